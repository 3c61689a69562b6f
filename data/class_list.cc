#include "data/class_list.h"

#include <filesystem>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/strip.h"
#include "base/text.h"
#include "data/line_reader.h"

namespace lockstep {
namespace {

constexpr std::string_view kMagic = "lockstep-classes";

std::string FirstLine(int64_t record_bytes) {
  return absl::StrCat(kMagic, " 1 for a .rec of ", record_bytes, " bytes");
}

}  // namespace

std::string ClassListPathOf(const std::string& records) {
  return std::filesystem::path(records).replace_extension(".classes");
}

bool IsClassList(const std::string& path) {
  absl::StatusOr<LineReader> lines = LineReader::Open(path);
  std::string_view line;
  return lines.ok() && lines->Next(line) && line.starts_with(kMagic);
}

std::string ClassListText(const std::vector<std::string>& classes, int64_t record_bytes) {
  std::string text = FirstLine(record_bytes) + "\n";
  for (size_t label = 0; label < classes.size(); ++label)
    absl::StrAppend(&text, label, " \"", absl::Utf8SafeCEscape(classes[label]), "\"\n");
  return text;
}

absl::StatusOr<std::vector<std::string>> ReadClassList(const std::string& path,
                                                       int64_t record_bytes) {
  ASSIGN_OR_RETURN(LineReader lines, LineReader::Open(path));
  std::string_view line;
  if (!lines.Next(line) || absl::StripAsciiWhitespace(line) != FirstLine(record_bytes)) {
    RETURN_IF_ERROR(lines.status());
    return BadInput(path,
                    " is not the list of classes of the .rec beside it; delete it, or pack again");
  }
  std::vector<std::string> classes;
  while (lines.Next(line)) {
    line = absl::StripAsciiWhitespace(line);
    if (line.empty()) continue;
    const std::string start = absl::StrCat(classes.size(), " \"");
    std::string_view name = line;
    if (!absl::ConsumePrefix(&name, start) || !absl::ConsumeSuffix(&name, "\"") ||
        !absl::CUnescape(name, &classes.emplace_back()))
      return BadInput(lines.Where(), ": expected ", start, "NAME\", found ", Quoted(line));
  }
  RETURN_IF_ERROR(lines.status());
  return classes;
}

}  // namespace lockstep
