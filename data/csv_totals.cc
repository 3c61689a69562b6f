#include "data/csv_totals.h"

#include <cmath>
#include <functional>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "data/csv_rows.h"

namespace lockstep {
namespace {

constexpr double kRounding = 1e-3;

// Half of the last decimal place that the cell shows.
double HalfUnit(std::string_view cell, char decimal) {
  const size_t mark = cell.rfind(decimal);
  return mark == std::string_view::npos
             ? 0.5
             : 0.5 * std::pow(0.1, static_cast<double>(cell.size() - mark - 1));
}

// Such as "total", "east subtotal" or "2026 total:".
bool NamesSums(std::string_view name) {
  const std::vector<std::string_view> words = absl::StrSplit(name, absl::ByAnyChar(" :"));
  return std::ranges::any_of(words,
                             std::bind_front(IsAmong, "|total|totals|subtotal|sum|summe|gesamt|"));
}

}  // namespace

CsvTotals::Kind CsvTotals::Judge(const std::vector<std::string>& cells) {
  const std::string& first =
      *std::ranges::find_if(cells, [](const std::string& cell) { return !cell.empty(); });
  if (first.size() < 3 || std::ranges::none_of(first, absl::ascii_isalpha)) return Kind::kValues;
  const std::string name = absl::AsciiStrToLower(first);
  if (name == "average" || name == "mean")
    return names_of_means_.insert(name).second ? Kind::kMeans : Kind::kValues;
  if (IsAmong("|max|min|maximum|minimum|median|count|std|stdev|", name)) return Kind::kStatistic;
  if (name != "all" && !NamesSums(name)) return Kind::kValues;
  if (!Fits(cells, at_last_sums_) &&
      !Fits(cells, std::vector<CsvTable::Column>(table_.columns.size()))) {
    has_namesake_ = true;
    return name == "all" ? Kind::kValues : Kind::kOnlyNamedSo;
  }
  at_last_sums_ = table_.columns;
  return Kind::kSums;
}

bool CsvTotals::Fits(const std::vector<std::string>& cells,
                     const std::vector<CsvTable::Column>& start) const {
  int64_t sums = 0;
  int64_t means = 0;  // A row of sums may have the mean of a price, or repeat the year.
  int64_t others = 0;
  for (size_t i = 0; i < cells.size(); ++i) {
    if (!IsCsvNumber(cells[i])) continue;
    const CsvTable::Column& column = table_.columns[i];
    const auto count = static_cast<double>(column.numbers - start[i].numbers);
    const auto is_near = [&](char decimal, double wanted) {
      const std::optional<double> value = ParseCsvNumber(cells[i], decimal);
      return value && count > 0 &&
             std::abs(*value - wanted) <=
                 kRounding * std::abs(wanted) + HalfUnit(cells[i], decimal);
    };
    const double with_point = column.sum_with_point - start[i].sum_with_point;
    const double with_comma = column.sum_with_comma - start[i].sum_with_comma;
    ++(is_near('.', with_point / count) || is_near(',', with_comma / count) ? means
       : is_near('.', with_point) || is_near(',', with_comma)               ? sums
                                                                            : others);
  }
  // The sums of a single row are also its means.
  if (others == 0) return sums > 0 || !has_namesake_;
  return !has_namesake_ && sums >= others;
}

bool CsvTotals::LastRowHoldsSums(const std::vector<std::string>& cells) const {
  constexpr int64_t kFewestRows = 6;
  const auto is_half_of = [](std::optional<double> value, double sum) {
    return value && std::abs(sum - 2 * *value) <= kRounding * std::abs(*value);
  };
  int64_t signs = 0;  // One sum alone may be chance.
  bool has_sum = false;
  for (size_t i = 0; i < cells.size(); ++i) {
    const CsvTable::Column& column = table_.columns[i];
    if (!cells[i].empty() && !is_half_of(ParseCsvNumber(cells[i], '.'), column.sum_with_point) &&
        !is_half_of(ParseCsvNumber(cells[i], ','), column.sum_with_comma))
      return false;
    const bool is_large =
        std::abs(column.sum_with_point) + std::abs(column.sum_with_comma) > 2 * kFewestRows;
    has_sum = has_sum || (!cells[i].empty() && is_large);
    signs += cells[i].empty() ? column.numbers + column.texts >= table_.rows - 1 : is_large;
  }
  return table_.rows >= kFewestRows && has_sum && signs >= 2;
}

}  // namespace lockstep
