#include "data/companion.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "base/file.h"

namespace lockstep {
namespace {

// `name` with the first whole word `from` replaced, or "" if it has none.
std::string WithWord(std::string name, std::string_view from, std::string_view to) {
  for (size_t at = name.find(from); at != std::string::npos; at = name.find(from, at + 1)) {
    const size_t end = at + from.size();
    if ((at == 0 || !absl::ascii_isalpha(name[at - 1])) && !absl::ascii_isalpha(name[end]))
      return name.replace(at, from.size(), to);
  }
  return "";
}

std::vector<std::string> CompanionPaths(const std::filesystem::path& path,
                                        const std::string& array) {
  const std::string name =
      absl::StrReplaceAll(path.filename().string(), {{"idx3", "idx1"}, {"idx4", "idx1"}});
  std::vector<std::string> names = {WithWord(name, "images", array + "s"),
                                    WithWord(name, "features", array + "s")};
  for (const std::string& word : {array, array + "s"}) {
    for (const char* data : {"data", "image", "images", "features", "x", "X"})
      names.push_back(WithWord(name, data, word));
    for (const char* mark : {"_", "-", "."})
      names.push_back(absl::StrCat(path.stem().string(), mark, word, path.extension().string()));
  }
  if (array == kLabelField) {
    for (const auto& [x, y] : {std::pair("x", "y"), {"X", "y"}, {"X", "Y"}})
      names.push_back(WithWord(name, x, y));
  }
  std::vector<std::string> paths;
  for (const std::string& each : names) {
    if (each.empty()) continue;
    // Either file may have been unpacked.
    paths.push_back(path.parent_path() / each);
    paths.push_back(path.parent_path() /
                    (each.ends_with(".gz") ? each.substr(0, each.size() - 3) : each + ".gz"));
  }
  return paths;
}

}  // namespace

absl::StatusOr<Arrays> ReadWithCompanions(const DataRequest& request,
                                          absl::StatusOr<Array> (*parse)(const Bytes& file)) {
  Arrays arrays;
  const auto read = [&](std::string_view name, const std::string& path) -> absl::Status {
    ASSIGN_OR_RETURN(const Bytes file, MapFile(path));
    ASSIGN_OR_RETURN(arrays.files.emplace_back(), FileWatch::Of(path));
    ASSIGN_OR_RETURN(arrays.by_name[std::string(name)], InContext(path, parse(file)));
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(read(kDataField, request.path));
  for (const auto& [name, optional] : request.wanted) {
    if (name == kDataField) continue;
    const bool is_given = name == kLabelField && !request.label_path.empty();
    const std::vector<std::string> paths =
        is_given ? std::vector{request.label_path} : CompanionPaths(request.path, name);
    const auto found = is_given ? paths.begin() : std::ranges::find_if(paths, Exists);
    if (found != paths.end()) {
      RETURN_IF_ERROR(read(name, *found));
    } else if (!optional) {
      return BadInput(request.path, " has no ", name, " file beside it, such as ", paths[0],
                      name == kLabelField ? request.training ? "; --label_train can name one"
                                                             : "; --label_val can name one"
                                          : "");
    }
  }
  return arrays;
}

}  // namespace lockstep
