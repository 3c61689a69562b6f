#include "data/csv_header.h"

#include <algorithm>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "data/csv_rows.h"

namespace lockstep {
namespace {

using Row = CsvRow;

// A spreadsheet's errors are such as #DIV/0! and #NAME?.
bool IsMissing(const std::string& cell) {
  return cell.empty() || (cell[0] == '#' && (cell.back() == '!' || cell.back() == '?')) ||
         IsAmong("|na|n/a|#n/a|#nv|nan|null|none|inf|-inf|?|-|", cell);
}

// Whether it has no value, and no name either, wherever `values` has a number. A row of only
// dashes says that the columns have no units.
bool LacksNumbers(const Row& row, const Row& values) {
  for (size_t i = 0; i < std::min(row.cells.size(), values.cells.size()); ++i) {
    if (IsCsvNumber(values.cells[i]) && !IsMissing(row.cells[i])) return false;
  }
  return row.numbers == 0 && std::ranges::any_of(row.cells, [](const std::string& cell) {
           return !cell.empty() && cell != "-";
         });
}

std::vector<int> YearsIn(const Row& row) {
  std::vector<int> years;
  for (const std::string& cell : row.cells) {
    if (int year = 0; absl::SimpleAtoi(cell, &year) && year >= 1900 && year <= 2100)
      years.push_back(year);
  }
  return years;
}

// Whether its numbers are two or more years in a row.
bool CountsYears(const Row& row) {
  const std::vector<int> years = YearsIn(row);
  const auto is_gap = [](int year, int next) { return std::abs(next - year) != 1; };
  return years.size() >= 2 && std::ssize(years) == row.numbers &&
         std::ranges::adjacent_find(years, is_gap) == years.end();
}

bool NamesYears(const Row& row, const Row& next) {
  return CountsYears(row) &&
         (row.numbers < std::ssize(row.cells) ? !CountsYears(next)
                                              : row.numbers >= 3 && YearsIn(next).empty());
}

// A header may have numbers for names. It gives itself away by a word above a column of numbers.
bool IsHeader(const Row& row, const Row& next) {
  int64_t words_above_numbers = 0;
  for (size_t i = 0; i < std::min(row.cells.size(), next.cells.size()); ++i) {
    const std::string& cell = row.cells[i];
    const bool is_word = !IsMissing(cell) && !absl::ascii_isdigit(cell[0]) && !IsCsvNumber(cell);
    words_above_numbers += is_word && IsCsvNumber(next.cells[i]) ? 1 : 0;
  }
  // pandas names the columns of a bare array 0, 1, 2, ...
  const size_t unnamed = row.cells[0].empty() ? 1 : 0;
  bool counts_up = row.cells.size() >= 3 || (unnamed == 1 && !next.cells[0].empty());
  for (size_t i = unnamed; i < row.cells.size(); ++i)
    counts_up = counts_up && row.cells[i] == absl::StrCat(i - unnamed);
  return words_above_numbers > 0 || NamesYears(row, next) ||
         (counts_up && !std::ranges::all_of(next.cells, [](const std::string& cell) {
            return cell.find_first_of(".,") == std::string::npos;
          }));
}

bool TellsColumnsApart(const Row& names, size_t width) {
  std::set<std::string_view> distinct(names.cells.begin() + 1, names.cells.end());
  return !distinct.contains("") && distinct.insert(names.cells[0]).second &&
         distinct.size() >= width;
}

// How many of its cells the flags or the training data have as names of columns.
int64_t CountKnownNames(const Row& row, const DataRequest& request) {
  std::set<std::string_view> names = absl::StrSplit(request.job.feature_columns(), ',');
  names.insert(request.columns.begin(), request.columns.end());
  names.insert(request.job.label_column().empty() ? kLabelField : request.job.label_column());
  return std::ranges::count_if(
      row.cells, [&](const std::string& cell) { return !cell.empty() && names.contains(cell); });
}

bool IsUnit(const std::string& cell) {
  return cell.empty() || cell[0] == '(' || cell[0] == '[' || cell.starts_with("°") ||
         IsAmong(
             "|mm|cm|m|km|in|ft|mg|g|kg|t|lb|ml|l|ms|s|sec|min|h|days|years|%|eur|usd|gbp|chf|"
             "€|$|£|k|hz|pa|hpa|bar|v|w|kw|kwh|m/s|km/h|m2|m²|ppm|pcs|-|",
             cell);
}

// Of two rows of words above the values, the lower gives units or the upper is a title.
bool HoldsUnits(const Row& upper, const Row& lower, size_t width, const DataRequest& request,
                CsvTable& table) {
  const int64_t lead = CountKnownNames(upper, request) - CountKnownNames(lower, request);
  if (lead != 0) return lead > 0;
  if (!TellsColumnsApart(lower, width) || std::ranges::all_of(lower.cells, IsUnit)) return true;
  const bool has_units = 2 * std::ranges::count_if(lower.cells, IsUnit) > std::ssize(lower.cells);
  table.notes.push_back(absl::StrCat("warning: of lines ", upper.line, " and ", lower.line, " of ",
                                     table.path, ", the ", has_units ? "first" : "second",
                                     " is taken for the header; --label_column with a name from "
                                     "either settles it"));
  return has_units;
}

// Whether most of the features that the training data had are among its cells. Small numbers, as
// pandas has for names, may as well be values.
bool NamesFeatures(const Row& row, const Row& next, std::span<const std::string> columns) {
  if (columns.empty()) return false;
  const bool next_has_fractions = std::ranges::any_of(next.cells, [](const std::string& cell) {
    return cell.find_first_of(".,") != std::string::npos && IsCsvNumber(cell);
  });
  const std::set<std::string_view> cells(row.cells.begin(), row.cells.end());
  const std::span<const std::string> features = columns.first(columns.size() - 1);
  const bool is_only_names =
      std::ranges::none_of(
          row.cells,
          [&](const std::string& cell) { return cell.find_first_of(".,") != std::string::npos; }) &&
      cells.size() == row.cells.size();
  return std::ssize(features) <
         2 * std::ranges::count_if(
                 features,
                 [&](const std::string& name) {
                   return cells.contains(name) &&
                          (name.size() > 2 || (next_has_fractions && is_only_names));
                 });
}

// The first row of values may lack all its numbers. Left out, it would shift every prediction.
std::span<const Row>::iterator FirstOfValues(std::span<const Row> rows,
                                             std::span<const Row>::iterator with_numbers,
                                             size_t width) {
  auto first = with_numbers;
  while (first != rows.begin() && LacksNumbers(first[-1], *with_numbers)) --first;
  if (first != rows.begin() && first[-1].cells.size() >= width) return first;
  // With no header above it, a lone word is a title, and a lone date is not.
  const std::string& example = with_numbers->cells[0];
  return std::find_if(first, with_numbers, [&](const Row& row) {
    const std::string& cell = row.cells[0];
    return row.cells.size() >= width ||
           (!example.empty() && cell.size() == example.size() && absl::ascii_isdigit(cell[0]) &&
            absl::ascii_isdigit(example[0]));
  });
}

}  // namespace

// Whatever stands above the header, or above the first row of values, is a title.
void FindHeader(std::span<const Row> rows, size_t width, const DataRequest& request,
                CsvTable& table) {
  auto first = std::ranges::find_if(rows, [&](const Row& row) {
    return row.numbers > 0 && row.cells.size() >= std::min<size_t>(2, width);
  });
  // Rows such as "Year;2024" may stand above the header, too.
  const auto wide_words = std::ranges::find_if(
      rows, [&](const Row& row) { return row.numbers == 0 && row.cells.size() >= width; });
  const auto is_narrow = [&](const Row& row) { return row.cells.size() < width; };
  if (wide_words != rows.end() && wide_words > first && std::all_of(first, wide_words, is_narrow))
    first = wide_words + 1;
  if (first == rows.end()) return;
  const auto is_class = [&](const std::string& cell) {
    return std::ranges::count(request.classes, cell) > 0 && !IsCsvNumber(cell);
  };
  const bool is_header =
      first + 1 != rows.end() && std::ranges::none_of(first->cells, is_class) &&
      (IsHeader(*first, first[1]) || NamesFeatures(*first, first[1], request.columns));
  if (!is_header) first = FirstOfValues(rows, first, width);
  const Row* header = nullptr;
  if (first - rows.begin() >= 2 && width > 1 && first[-2].numbers == 0 &&
      first[-2].line + 1 == first[-1].line && TellsColumnsApart(first[-2], width)) {
    header = HoldsUnits(first[-2], first[-1], width, request, table) ? &first[-2] : &first[-1];
  } else if (first != rows.begin() && first[-1].cells.size() >= width) {
    header = &first[-1];
  } else if (is_header) {
    header = &*first++;
  }
  table.first_line = first->line;
  table.columns.resize(header != nullptr ? std::max(width, header->cells.size()) : width);
  for (size_t i = 0; header != nullptr && i < header->cells.size(); ++i)
    table.columns[i].name = header->cells[i];
}

}  // namespace lockstep
