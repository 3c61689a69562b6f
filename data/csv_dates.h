#pragma once

#include <string>
#include <vector>

#include "data/csv_table.h"

namespace lockstep {

// For a table that is read as a series. Adds warnings if its dates repeat, are out of order, or
// have gaps other than weekends.
absl::Status WarnOfDates(const CsvTable& table, std::vector<std::string>& notes);

}  // namespace lockstep
