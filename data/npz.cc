#include "data/npz.h"

#include <zip.h>

#include <algorithm>
#include <array>

#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "base/file.h"
#include "base/text.h"
#include "data/npy.h"

namespace lockstep {
namespace {

using Archive = std::unique_ptr<zip_t, decltype(&zip_discard)>;

absl::StatusOr<Archive> OpenArchive(const Bytes& file) {
  zip_error_t error;
  zip_error_init(&error);
  zip_source_t* source = zip_source_buffer_create(file.data(), file.size(), /*freep=*/0, &error);
  Archive archive(source == nullptr ? nullptr : zip_open_from_source(source, ZIP_RDONLY, &error),
                  zip_discard);
  const std::string cause = zip_error_strerror(&error);
  zip_error_fini(&error);
  if (archive != nullptr) return archive;
  zip_source_free(source);
  return BadInput("the file is truncated or damaged: ", cause);
}

absl::StatusOr<Array> Unpack(zip_t* archive, int64_t index) {
  zip_stat_t info;
  const std::unique_ptr<zip_file_t, decltype(&zip_fclose)> entry(zip_fopen_index(archive, index, 0),
                                                                 zip_fclose);
  if (entry == nullptr || zip_stat_index(archive, index, 0, &info) != 0)
    return BadInput("it cannot be unpacked: ", zip_strerror(archive));
  SpillBuffer unpacked;
  std::array<char, 1 << 16> block;
  for (uint64_t total = 0; total <= info.size;) {
    const int64_t count = zip_fread(entry.get(), block.data(), block.size());
    if (count < 0) return BadInput("it is damaged: ", zip_file_strerror(entry.get()));
    if (count == 0) break;
    RETURN_IF_ERROR(unpacked.Append({block.data(), static_cast<size_t>(count)}));
    total += count;
  }
  ASSIGN_OR_RETURN(const Bytes bytes, std::move(unpacked).Finish());
  return ParseNpy(bytes);
}

}  // namespace

absl::StatusOr<Arrays> ParseNpz(const Bytes& file, const std::vector<DataRequest::Wanted>& wanted) {
  constexpr size_t kNamesShown = 20;
  ASSIGN_OR_RETURN(const Archive archive, OpenArchive(file));
  std::vector<std::string> names;
  for (int64_t i = 0; i < zip_get_num_entries(archive.get(), 0); ++i) {
    const char* name = zip_get_name(archive.get(), i, 0);
    names.emplace_back(absl::StripSuffix(name == nullptr ? "" : name, ".npy"));
  }
  Arrays arrays;
  for (const auto& [name, optional] : wanted) {
    if (const auto entry = std::ranges::find(names, name); entry != names.end()) {
      ASSIGN_OR_RETURN(
          arrays.by_name[name],
          InContext("array " + Quoted(name), Unpack(archive.get(), entry - names.begin())));
    } else if (!optional) {
      return BadInput(
          "the model needs the array ", Quoted(name), ", but the file has ",
          names.empty()
              ? "none"
              : absl::StrJoin(std::span(names).first(std::min(kNamesShown, names.size())), ", "));
    }
  }
  return arrays;
}

absl::StatusOr<Arrays> ReadNpz(const DataRequest& request) {
  ASSIGN_OR_RETURN(const Bytes file, MapFile(request.path));
  return InContext(request.path, ParseNpz(file, request.wanted));
}

}  // namespace lockstep
