#pragma once

#include <string>
#include <vector>

#include "data/csv_table.h"

namespace lockstep {

// For a table that is read as a series. Adds warnings if its first column of dates repeats one, is
// out of order, or has gaps. A series that never has a Saturday or a Sunday has no gap there.
absl::Status WarnOfDates(const CsvTable& table, std::vector<std::string>& notes);

}  // namespace lockstep
