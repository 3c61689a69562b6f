#include "tools/cli/table.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "base/text.h"

namespace lockstep {

std::string Table(const std::vector<std::vector<std::string>>& rows, Range numbers) {
  std::vector<size_t> widths(rows[0].size());
  for (const auto& row : rows) {
    for (size_t i = 0; i < widths.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string text;
  for (const auto& row : rows) {
    std::string line;
    for (int64_t i = 0; i < std::ssize(widths); ++i) {
      const std::string gap(widths[i] - row[i].size(), ' ');
      absl::StrAppend(&line, numbers.Contains(i) ? gap + row[i] : row[i] + gap, "  ");
    }
    absl::StrAppend(&text, Printable(absl::StripTrailingAsciiWhitespace(line)), "\n");
  }
  return text;
}

}  // namespace lockstep
