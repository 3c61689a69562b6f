#pragma once

#include "data/array.h"
#include "data/dataset.h"

namespace lockstep {

// A row is a sample, or with --window a step of a series. The numbers go to a temporary file, so a
// file of any size needs memory only for the line numbers of its rows.
absl::StatusOr<Arrays> ReadCsv(const DataRequest& given);

}  // namespace lockstep
