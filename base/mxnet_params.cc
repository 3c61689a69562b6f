#include "base/mxnet_params.h"

#include <array>

#include "absl/strings/strip.h"
#include "base/text.h"

namespace lockstep {
namespace {

constexpr uint64_t kListMagic = 0x112;

class Cursor {
 public:
  explicit Cursor(Bytes file) : file_(std::move(file)) {}

  size_t offset() const { return offset_; }

  absl::StatusOr<Bytes> Take(uint64_t count) {
    if (count > file_.size() - offset_) {
      return BadInput("the file is truncated: expected ", count, " bytes at offset ", offset_,
                      ", found ", file_.size() - offset_);
    }
    return file_.Part(std::exchange(offset_, offset_ + count), count);
  }

  template <typename T>
  absl::StatusOr<T> Take() {
    ASSIGN_OR_RETURN(const Bytes bytes, Take(sizeof(T)));
    return LoadUnaligned<T>(bytes.data());
  }

 private:
  const Bytes file_;
  size_t offset_ = 0;
};

absl::StatusOr<StoredTensor> TakeTensor(Cursor& cursor) {
  constexpr std::array<ElementType, 7> kTypes = {{{ElementType::kFloat, 4},
                                                  {ElementType::kFloat, 8},
                                                  {ElementType::kFloat, 2},
                                                  {ElementType::kUnsigned, 1},
                                                  {ElementType::kSigned, 4},
                                                  {ElementType::kSigned, 1},
                                                  {ElementType::kSigned, 8}}};
  using Words = std::array<uint32_t, 3>;
  ASSIGN_OR_RETURN(const Words head, cursor.Take<Words>());
  const auto [magic, storage, axes] = head;
  if (magic != 0xF993FAC9 && magic != 0xF993FACA)
    return BadInput("it is not an array of MXNet 1.x; load the file in MXNet and save it again");
  if (storage != 0) return BadInput("it is sparse; expected a dense array");
  if (axes > 32) return BadInput("it has ", axes, " axes");
  StoredTensor tensor;
  for (uint32_t i = 0; i < axes; ++i) {
    ASSIGN_OR_RETURN(tensor.shape.emplace_back(), cursor.Take<int64_t>());
  }
  ASSIGN_OR_RETURN(const Words device_and_type, cursor.Take<Words>());
  const std::optional<int64_t> values = CheckedNumValues(tensor.shape, int64_t{1} << 56);
  if (!values || device_and_type[2] >= kTypes.size())
    return BadInput("it has the shape ", ShapeText(tensor.shape), " and the type ",
                    device_and_type[2]);
  tensor.type = kTypes[device_and_type[2]];
  ASSIGN_OR_RETURN(tensor.bytes, cursor.Take(*values * tensor.type.bytes));
  return tensor;
}

std::string Renamed(std::string_view name) {
  if (!absl::ConsumePrefix(&name, "arg:")) absl::ConsumePrefix(&name, "aux:");
  for (const auto& [theirs, ours] : {std::pair("weight", "weight"),
                                     {"bias", "bias"},
                                     {"gamma", "weight"},
                                     {"beta", "bias"},
                                     {"moving_mean", "running_mean"},
                                     {"moving_var", "running_var"},
                                     {"running_mean", "running_mean"},
                                     {"running_var", "running_var"}}) {
    std::string_view layer = name;
    if (absl::ConsumeSuffix(&layer, theirs) &&
        (absl::ConsumeSuffix(&layer, "_") || absl::ConsumeSuffix(&layer, ".")))
      return absl::StrCat(layer, ".", ours);
  }
  return std::string(name);
}

}  // namespace

bool IsMxnetParams(std::string_view file) {
  return file.starts_with(absl::StrCat(BytesOf(kListMagic), BytesOf(uint64_t{0})));
}

absl::StatusOr<StoredTensors> ParseMxnetParams(const Bytes& file) {
  Cursor cursor(file);
  RETURN_IF_ERROR(cursor.Take(2 * sizeof(uint64_t)).status());
  ASSIGN_OR_RETURN(const uint64_t count, cursor.Take<uint64_t>());
  std::vector<StoredTensor> tensors;
  while (tensors.size() < count) {
    const std::string place =
        absl::StrCat("array ", tensors.size(), " at offset ", cursor.offset());
    ASSIGN_OR_RETURN(tensors.emplace_back(), InContext(place, TakeTensor(cursor)));
  }
  ASSIGN_OR_RETURN(const uint64_t names, cursor.Take<uint64_t>());
  if (names != count) return BadInput("it has ", count, " arrays but ", names, " names");
  StoredTensors named;
  for (StoredTensor& tensor : tensors) {
    ASSIGN_OR_RETURN(const uint64_t length, cursor.Take<uint64_t>());
    ASSIGN_OR_RETURN(const Bytes name, cursor.Take(length));
    if (!named.emplace(Renamed(name.view()), std::move(tensor)).second)
      return BadInput("it has ", Quoted(name.view()), " twice");
  }
  return named;
}

}  // namespace lockstep
