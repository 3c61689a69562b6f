#include "data/csv_warnings.h"

#include "absl/strings/str_replace.h"
#include "base/text.h"
#include "data/csv_rows.h"

namespace lockstep {
namespace {

bool HoldsNumberedDays(const CsvTable& table, const CsvTable::Column& column) {
  constexpr int kMonthDays = 31;
  const bool is_named = column.is_called_date();
  const bool is_long = table.rows >= 10;
  return (column.may_be_days && (is_named || (is_long && column.longest_step <= kMonthDays))) ||
         (column.may_be_joined_dates && (is_named || is_long));
}

bool HoldsAmounts(const CsvTable::Column& column) {
  const std::string bare = absl::StrReplaceAll(
      column.first_cell, {{"$", ""}, {"€", ""}, {"£", ""}, {"¥", ""}, {" ", ""}});
  return !column.is_numeric() && IsCsvNumber(bare) &&
         column.first_cell.find_first_not_of("0123456789 .,-") != std::string::npos;
}

}  // namespace

void WarnOfColumn(const CsvTable& table, int index, bool is_feature,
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
  if (HoldsAmounts(column))
    warn("has amounts such as ", Quoted(column.first_cell),
         ", which count as words; save them without the currency's sign");
}

}  // namespace lockstep
