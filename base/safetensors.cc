#include "base/safetensors.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "base/file.h"
#include "base/text.h"

namespace lockstep {
namespace {

using Json = nlohmann::json;
using NamedType = std::pair<std::string_view, ElementType>;

constexpr uint64_t kHeaderLimitBytes = 100'000'000;
constexpr int kHeaderDepthLimit = 8;
constexpr std::array<NamedType, 13> kTypes = {{
    {"F32", {ElementType::kFloat, 4}},
    {"F64", {ElementType::kFloat, 8}},
    {"F16", {ElementType::kFloat, 2}},
    {"BF16", {ElementType::kBrainFloat, 2}},
    {"I64", {ElementType::kSigned, 8}},
    {"I32", {ElementType::kSigned, 4}},
    {"I16", {ElementType::kSigned, 2}},
    {"I8", {ElementType::kSigned, 1}},
    {"U64", {ElementType::kUnsigned, 8}},
    {"U32", {ElementType::kUnsigned, 4}},
    {"U16", {ElementType::kUnsigned, 2}},
    {"U8", {ElementType::kUnsigned, 1}},
    {"BOOL", {ElementType::kUnsigned, 1}},
}};

absl::StatusOr<Shape> Sizes(const Json& entry, const char* key) {
  const auto is_size = [](const Json& n) {
    return n.is_number_unsigned() && n.get<uint64_t>() >> 62 == 0;
  };
  const auto list = entry.find(key);
  if (list == entry.end() || !list->is_array() ||
      !std::all_of(list->begin(), list->end(), is_size)) {
    return BadInput("its ", key, " is not a list of sizes");
  }
  return list->get<Shape>();
}

absl::StatusOr<StoredTensor> ParseEntry(const Json& entry, const Bytes& data) {
  const auto dtype = entry.find("dtype");
  if (dtype == entry.end() || !dtype->is_string()) return BadInput("it has no dtype");
  ASSIGN_OR_RETURN(Shape shape, Sizes(entry, "shape"));
  ASSIGN_OR_RETURN(StoredTensor tensor,
                   StoredTensor::Of(dtype->get<std::string>(), std::move(shape)));
  ASSIGN_OR_RETURN(const Shape offsets, Sizes(entry, "data_offsets"));
  if (offsets.size() != 2 || offsets[1] - offsets[0] != tensor.size_bytes()) {
    return BadInput("its offsets ", ShapeText(offsets), " do not fit its shape ",
                    ShapeText(tensor.shape));
  }
  if (std::cmp_greater(offsets[1], data.size())) {
    return BadInput("the file is truncated: expected ", offsets[1], " bytes of data, found ",
                    data.size());
  }
  tensor.bytes = data.Part(offsets[0], tensor.size_bytes());
  return tensor;
}

absl::StatusOr<Json> ParseHeader(const Bytes& file) {
  if (file.size() < 10 || file.data()[8] != '{') {
    return BadInput("this is not a safetensors file",
                    file.view().starts_with("PK") ? " (if torch.save wrote it, save the state dict "
                                                    "with safetensors.torch.save_file instead)"
                                                  : "");
  }
  const auto header_bytes = LoadUnaligned<uint64_t>(file.data());
  if (header_bytes > kHeaderLimitBytes) {
    return BadInput("its header of ", header_bytes, " bytes is past the limit of ",
                    kHeaderLimitBytes);
  }
  if (header_bytes > file.size() - 8) {
    return BadInput("the file is truncated: expected a header of ", header_bytes, " bytes, found ",
                    file.size() - 8);
  }
  const auto shallow = [](int depth, Json::parse_event_t, Json&) {
    return depth < kHeaderDepthLimit;
  };
  Json header =
      Json::parse(file.view().substr(8, header_bytes), shallow, /*allow_exceptions=*/false);
  if (!header.is_object()) return BadInput("its header is not a JSON object");
  return absl::StatusOr<Json>(std::in_place, std::move(header));
}

}  // namespace

absl::StatusOr<StoredTensor> StoredTensor::Of(std::string_view dtype, Shape shape) {
  const auto* type = std::ranges::find(kTypes, dtype, &NamedType::first);
  if (type == kTypes.end()) return BadInput("its dtype ", Quoted(dtype), " is not supported");
  if (!CheckedNumValues(shape, int64_t{1} << 56))
    return BadInput("no offsets can fit its shape ", ShapeText(shape));
  return StoredTensor{std::move(shape), type->second, {}, dtype == "BOOL"};
}

std::string_view StoredTensor::dtype() const {
  return is_boolean ? "BOOL" : std::ranges::find(kTypes, type, &NamedType::second)->first;
}

absl::StatusOr<StoredTensors> ParseSafetensors(const Bytes& file) {
  ASSIGN_OR_RETURN(const Json header, ParseHeader(file));
  const auto header_bytes = LoadUnaligned<uint64_t>(file.data());
  StoredTensors tensors;
  for (const auto& [name, entry] : header.items()) {
    if (name == "__metadata__") continue;
    ASSIGN_OR_RETURN(tensors[name], InContext("tensor " + Quoted(name),
                                              ParseEntry(entry, file.Part(8 + header_bytes))));
  }
  return tensors;
}

absl::StatusOr<Metadata> ParseSafetensorsMetadata(const Bytes& file) {
  ASSIGN_OR_RETURN(const Json header, ParseHeader(file));
  const Json entries = header.value("__metadata__", Json::object());
  Metadata metadata;
  for (const auto& [key, value] : entries.items()) {
    if (value.is_string()) metadata[key] = value.get<std::string>();
  }
  return metadata;
}

absl::StatusOr<SafetensorsWriter> SafetensorsWriter::Make(const std::string& path,
                                                          const StoredTensors& tensors) {
  ASSIGN_OR_RETURN(NewFile file, NewFile::Make(path));
  SafetensorsWriter writer(std::move(file), tensors);
  RETURN_IF_ERROR(writer.file_.Append(writer.header_.bytes));
  return writer;
}

SafetensorsHeader::SafetensorsHeader(const StoredTensors& tensors, const Metadata& metadata) {
  // Wider types go first, which leaves every tensor aligned.
  std::vector<const StoredTensors::value_type*> order;
  for (const auto& named : tensors) order.push_back(&named);
  std::ranges::stable_sort(order, std::greater(),
                           [](const auto* named) { return named->second.type.bytes; });

  Json header = {{"__metadata__", {{"format", "pt"}}}};
  for (const auto& [key, value] : metadata) header["__metadata__"][key] = value;
  int64_t offset = 0;
  for (const auto* named : order) {
    const auto& [name, tensor] = *named;
    const int64_t size = tensor.size_bytes();
    header[name] = {{"dtype", tensor.dtype()},
                    {"shape", tensor.shape},
                    {"data_offsets", {offset, offset + size}}};
    offsets[name] = offset;
    offset += size;
  }
  std::string text = header.dump(-1, ' ', false, Json::error_handler_t::replace);
  text.resize(RoundUp(std::ssize(text), 8), ' ');
  const uint64_t header_bytes = text.size();
  for (auto& [name, start] : offsets) start += 8 + std::ssize(text);
  bytes = absl::StrCat(BytesOf(header_bytes), text);
}

}  // namespace lockstep
