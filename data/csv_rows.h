// The syntax of CSV files: cells, and the numbers in them.

#pragma once

#include <optional>
#include <string>
#include <vector>

#include "data/line_reader.h"

namespace lockstep {

// Splits a file into rows of cells, without quotes or the spaces around them. It skips empty rows
// and comments that start with #, and drops the empty cells at a row's end.
class CsvRows {
 public:
  static constexpr size_t kMaxColumns = 1 << 22;

  static absl::StatusOr<CsvRows> Open(const std::string& path, char separator);

  // False at the end, or after an error, which `status` then holds.
  bool Next();
  const std::vector<std::string>& cells() const { return cells_; }
  // Empty past the row's end.
  std::string_view CellAt(size_t column) const {
    return column < cells_.size() ? cells_[column] : std::string_view();
  }
  int64_t line_number() const { return line_number_; }  // On which the row starts.
  absl::Status status() const { return status_.ok() ? lines_.status() : status_; }
  // Whether that error is the same with any separator.
  bool is_unreadable() const { return !lines_.status().ok(); }

 private:
  CsvRows(LineReader lines, char separator) : lines_(std::move(lines)), separator_(separator) {}

  bool Split(std::string_view line);
  bool TakeQuoted(std::string_view& line, std::string& cell);

  LineReader lines_;
  char separator_;
  std::vector<std::string> cells_;
  int64_t line_number_ = 0;
  absl::Status status_;
};

// `decimal` is '.' or ','. The other of the two, a space or an apostrophe may group thousands.
// Spreadsheets' TRUE and FALSE are 1 and 0, 5% is 0.05, and (5) is -5.
std::optional<double> ParseCsvNumber(std::string_view cell, char decimal);

// Whatever its case. `list` has a bar on either side of each word, and no capitals.
bool IsAmong(std::string_view list, std::string_view cell);

// With either decimal mark.
inline bool IsCsvNumber(std::string_view cell) {
  return ParseCsvNumber(cell, '.') || ParseCsvNumber(cell, ',');
}

}  // namespace lockstep
