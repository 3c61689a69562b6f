#include "data/csv_warnings.h"

#include <array>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "base/text.h"
#include "data/csv_rows.h"

namespace lockstep {
namespace {

using Date = std::array<int, 3>;  // Year, month, day.

// Of a cell that begins like 2026-01-31, 1/31/2026 or 31.01.2026.
std::optional<Date> DateOf(std::string_view cell, bool day_first) {
  const std::vector<std::string_view> parts =
      absl::StrSplit(cell.substr(0, cell.find_first_of(" T")), absl::ByAnyChar("-/."));
  Date date{};
  for (size_t i = 0; i < date.size(); ++i) {
    if (parts.size() != date.size() || !absl::SimpleAtoi(parts[i], &date[i])) return std::nullopt;
  }
  if (parts[0].size() != 4)
    date = day_first ? Date{date[2], date[1], date[0]} : Date{date[2], date[0], date[1]};
  return date[1] <= 12 && date[2] <= 31 ? std::optional(date) : std::nullopt;
}

bool IsDate(std::string_view cell) { return DateOf(cell, false) || DateOf(cell, true); }

// However its days and months can be read.
bool RunsBackward(const CsvTable::Column& column) {
  bool is_read = false;
  for (const bool day_first : {false, true}) {
    const std::optional<Date> first = DateOf(column.first_cell, day_first);
    const std::optional<Date> last = DateOf(column.last_cell, day_first);
    if (!first || !last) continue;
    if (*first <= *last) return false;
    is_read = true;
  }
  return is_read;
}

bool HoldsNumberedDays(const CsvTable& table, const CsvTable::Column& column) {
  constexpr int kMonthDays = 31;
  const std::string name = absl::AsciiStrToLower(column.name);
  const bool is_named = absl::StrContains(name, "date") || absl::StrContains(name, "datum");
  const bool is_long = table.rows >= 10;
  return (column.may_be_days && (is_named || (is_long && column.longest_step <= kMonthDays))) ||
         (column.may_be_joined_dates && (is_named || is_long));
}

bool HoldsAmounts(const CsvTable::Column& column) {
  const std::string bare = absl::StrReplaceAll(
      column.first_cell, {{"$", ""}, {"€", ""}, {"£", ""}, {"¥", ""}, {" ", ""}});
  return !column.is_numeric() && (ParseCsvNumber(bare, '.') || ParseCsvNumber(bare, ',')) &&
         column.first_cell.find_first_not_of("0123456789 .,-") != std::string::npos;
}

}  // namespace

void WarnOfColumn(const CsvTable& table, int index, bool is_feature, bool is_series,
                  std::vector<std::string>& notes) {
  const CsvTable::Column& column = table.columns[index];
  const auto warn = [&](const auto&... parts) {
    notes.push_back(
        absl::StrCat("warning: ", table.ColumnName(index), " of ", table.path, " ", parts...));
  };
  if (is_feature && HoldsNumberedDays(table, column))
    warn("looks like dates as ",
         column.may_be_days ? "a spreadsheet's serial numbers" : "numbers such as 20260131",
         ", and is taken as a feature; name the features with --feature_columns");
  if (is_series && RunsBackward(column))
    warn("runs from ", column.first_cell, " back to ", column.last_cell,
         ", but --window predicts each next row; put the oldest first");
  if (is_series && column.line_of_repeat != 0 && IsDate(column.first_cell))
    warn("repeats a date on line ", column.line_of_repeat,
         ", but --window takes all rows for one series; give each series a column of its own");
  if (HoldsAmounts(column))
    warn("has amounts such as ", Quoted(column.first_cell),
         ", which count as words; save them without the currency's sign");
}

}  // namespace lockstep
