#pragma once

#include <string>
#include <vector>

#include "data/csv_table.h"

namespace lockstep {

// Adds a warning for each way in which the column at `index` is probably not what the model should
// get: dates as a feature, or amounts that count as words.
void WarnOfColumn(const CsvTable& table, int index, bool is_feature,
                  std::vector<std::string>& notes);

}  // namespace lockstep
