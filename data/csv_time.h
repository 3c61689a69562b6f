#pragma once

#include <optional>
#include <string_view>

#include "absl/time/civil_time.h"

namespace lockstep {

struct CsvTime {
  absl::CivilSecond local;
  int offset = 0;  // Seconds ahead of UTC.
};

// Reads 2026-01-31, 1/31/26, 31.01.2026, 31-Jan-2026, "Jan 31, 2026", 2026-01, 01/2026, Jan-26 and
// 2026-Q1, each perhaps with a time. With `is_surely_one` it also reads 2026, 20260131, and a
// spreadsheet's number of a day.
std::optional<CsvTime> ParseCsvTime(std::string_view text, bool day_first, bool is_surely_one);

}  // namespace lockstep
