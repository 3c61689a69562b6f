#pragma once

#include "data/dataset.h"

namespace lockstep {

struct SyntheticField {
  std::string name;
  Shape shape;
  int64_t index_limit = 0;  // If positive, whole numbers below it; else reals in [0, 1).
};

// `size` random samples, for --benchmark. A small pool repeats, so that they cost no more to read
// than an array in memory does.
std::unique_ptr<Dataset> MakeSyntheticDataset(std::vector<SyntheticField> fields, int64_t size);

}  // namespace lockstep
