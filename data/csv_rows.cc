#include "data/csv_rows.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"

namespace lockstep {
namespace {

std::optional<double> ParsePlain(std::string_view text) {
  double value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size() || !std::isfinite(value))
    return std::nullopt;
  return value;
}

// Takes the marks out of "1,234,567". False if they do not stand at every third digit.
bool Ungroup(std::string& digits, char other_mark) {
  const size_t first = digits.find_first_of(std::string{other_mark, ' ', '\''});
  if (first == std::string::npos) return true;
  const char mark = digits[first];
  if (first == 0 || first > 3 || digits[0] == '0' || (digits.size() - first) % 4 != 0) return false;
  for (size_t i = 0; i < digits.size(); ++i) {
    if (i >= first && (i - first) % 4 == 0 ? digits[i] != mark : !absl::ascii_isdigit(digits[i]))
      return false;
  }
  std::erase(digits, mark);
  return true;
}

}  // namespace

absl::StatusOr<CsvRows> CsvRows::Open(const std::string& path, char separator) {
  ASSIGN_OR_RETURN(LineReader lines, LineReader::Open(path));
  return CsvRows(std::move(lines), separator);
}

bool CsvRows::Next() {
  for (std::string_view line; status_.ok() && lines_.Next(line);) {
    line_number_ = lines_.line_number();
    // A spreadsheet's errors, such as #N/A, are cells and must not vanish as comments.
    const bool is_error_cell = line.size() > 1 && absl::ascii_isupper(line[1]) &&
                               line.substr(0, 8).find_first_of("/!?") != std::string_view::npos;
    if (line.starts_with('#') && !is_error_cell) continue;
    if (!Split(line)) return false;
    while (!cells_.empty() && cells_.back().empty()) cells_.pop_back();
    if (!cells_.empty()) return true;
  }
  return false;
}

bool CsvRows::Split(std::string_view line) {
  cells_.clear();
  while (cells_.size() < kMaxColumns) {
    std::string& cell = cells_.emplace_back();
    while (line.starts_with(' ')) line.remove_prefix(1);
    if (absl::ConsumePrefix(&line, "\"") && !TakeQuoted(line, cell)) return false;
    const size_t end = line.find(separator_);
    cell += line.substr(0, end);
    absl::StripAsciiWhitespace(&cell);
    if (end == std::string_view::npos) return true;
    line.remove_prefix(end + 1);
  }
  status_ = BadInput(lines_.Where(), " has more than ", kMaxColumns, " cells");
  return false;
}

// A quoted cell may go on over several lines.
bool CsvRows::TakeQuoted(std::string_view& line, std::string& cell) {
  constexpr size_t kMaxCellBytes = 1 << 20;
  const std::string opened = lines_.Where();
  while (cell.size() < kMaxCellBytes) {
    const size_t quote = line.find('"');
    cell += line.substr(0, quote);
    if (quote == std::string_view::npos) {
      if (!lines_.Next(line)) break;
      cell += '\n';
      continue;
    }
    line.remove_prefix(quote + 1);
    if (!absl::ConsumePrefix(&line, "\"")) return true;
    cell += '"';
  }
  status_ = BadInput(opened, ": a quote is opened and never closed");
  return false;
}

std::optional<double> ParseCsvNumber(std::string_view cell, char decimal) {
  constexpr size_t kLongestNumber = 400;
  if (decimal == '.' || !absl::StrContains(cell, '.')) {
    if (const std::optional<double> plain = ParsePlain(cell)) return plain;
  }
  if (absl::EqualsIgnoreCase(cell, "true")) return 1;
  if (absl::EqualsIgnoreCase(cell, "false")) return 0;
  if (cell.size() > kLongestNumber) return std::nullopt;
  if (cell.starts_with('(') && cell.ends_with(')')) {
    const std::string_view inner = cell.substr(1, cell.size() - 2);
    if (inner.find_first_of("0123456789.,") != 0) return std::nullopt;
    return ParseCsvNumber(absl::StrCat("-", inner), decimal);
  }
  double factor = absl::ConsumePrefix(&cell, "-") || absl::ConsumePrefix(&cell, "\xE2\x88\x92")
                      ? -1
                      : 1;  // Or U+2212.
  if (factor > 0) absl::ConsumePrefix(&cell, "+");
  if (absl::ConsumeSuffix(&cell, "%")) factor /= 100;
  // The narrow no-break space of French numbers.
  const std::string text =
      absl::StrReplaceAll(absl::StripTrailingAsciiWhitespace(cell), {{"\xE2\x80\xAF", " "}});
  const size_t mark = text.find(decimal);
  std::string plain = text.substr(0, mark);
  if (plain.starts_with('-') || !Ungroup(plain, decimal == '.' ? ',' : '.')) return std::nullopt;
  if (mark != std::string::npos) absl::StrAppend(&plain, ".", text.substr(mark + 1));
  const std::optional<double> value = ParsePlain(plain);
  return value ? std::optional(*value * factor) : std::nullopt;
}

bool IsAmong(std::string_view list, std::string_view cell) {
  return absl::StrContains(list, "|" + absl::AsciiStrToLower(cell) + "|");
}

}  // namespace lockstep
