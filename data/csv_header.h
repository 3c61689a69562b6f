#pragma once

#include <span>
#include <string>
#include <vector>

#include "data/csv_table.h"

namespace lockstep {

struct CsvRow {
  std::vector<std::string> cells;
  int64_t line = 0;
  int64_t numbers = 0;
};

// Tells titles, the header, units and values apart in a file's first `rows`, of which those with
// numbers mostly have `width` cells. Gives the table its first line and its columns, or leaves it
// without any if no row has values.
void FindHeader(std::span<const CsvRow> rows, size_t width, const DataRequest& request,
                CsvTable& table);

}  // namespace lockstep
