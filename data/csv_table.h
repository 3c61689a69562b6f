// Works out the layout of a CSV file as spreadsheets save it.

#pragma once

#include <algorithm>
#include <set>
#include <string>
#include <vector>

#include "base/status.h"
#include "data/dataset.h"

namespace lockstep {

struct CsvTable {
  struct Column {
    // A column of dates or names may have a stray number. One of numbers with some words is a
    // mistake.
    bool is_numeric() const { return numbers > 0 && numbers * 10 >= texts; }
    bool is_called_date() const;

    std::string name;  // From the header, or empty.
    int64_t numbers = 0;
    int64_t texts = 0;
    // Over its cells that are numbers by one decimal mark only, or differ between the two.
    int64_t line_with_point = 0;
    int64_t line_with_comma = 0;
    int64_t line_in_doubt = 0;
    std::string cell_in_doubt;
    double sum_with_point = 0;
    double sum_with_comma = 0;
    // To tell dates by.
    std::string first_cell;
    bool may_be_days = true;
    bool may_be_joined_dates = true;  // Such as 20260131.
    double last_number = 0;
    double longest_step = 0;  // Infinite if it ever falls.
  };

  // Reads the whole file once. Where it leaves doubt, the error names the flag that settles it.
  static absl::StatusOr<CsvTable> Survey(const DataRequest& request);

  // '.' or ',', as the given columns use it.
  absl::StatusOr<char> DecimalMark(const std::vector<int>& used, const proto::Job& job) const;

  bool has_header() const {
    return std::ranges::any_of(columns, [](const Column& column) { return !column.name.empty(); });
  }
  bool HoldsValues(int64_t line) const { return line >= first_line && !left_out.contains(line); }

  // "column 'price'", or "column 3"
  std::string ColumnName(int column) const;

  std::string path;
  char separator = ',';
  int64_t first_line = 0;          // Of the first row of values.
  std::set<int64_t> left_out;      // Lines of totals, and of a footer.
  std::vector<std::string> notes;  // On those, for the log.
  int64_t rows = 0;
  std::vector<Column> columns;
};

}  // namespace lockstep
