#pragma once

#include <set>
#include <string>
#include <vector>

#include "data/csv_table.h"

namespace lockstep {

// Tells rows of totals from rows of values, by the sums that a table's columns have so far. A name
// alone is not enough, since a firm may be called Total and a class "average".
class CsvTotals {
 public:
  // Only the first row with a name such as Average is kMeans. kStatistic is such as Max.
  enum class Kind : uint8_t { kValues, kSums, kMeans, kStatistic, kOnlyNamedSo };

  // `table` must outlive it, and be told of every row of values before the next row is judged.
  explicit CsvTotals(const CsvTable& table) : table_(table), at_last_sums_(table.columns.size()) {}

  Kind Judge(const std::vector<std::string>& cells);
  // Whether the table's last row, which has no such name, holds the sums of the rows above it.
  bool LastRowHoldsSums(const std::vector<std::string>& cells) const;

 private:
  // Whether most of the row's numbers are sums of the rows since `start`.
  bool Fits(const std::vector<std::string>& cells,
            const std::vector<CsvTable::Column>& start) const;

  const CsvTable& table_;
  std::vector<CsvTable::Column> at_last_sums_;
  std::set<std::string> names_of_means_;
  bool has_namesake_ = false;  // A row was only named so, and the next needs stronger proof.
};

}  // namespace lockstep
