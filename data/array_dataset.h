#pragma once

#include "data/array.h"
#include "data/dataset.h"

namespace lockstep {

// Serves `arrays` as a data set. With image flags, the array `data` is treated as images.
absl::StatusOr<std::unique_ptr<Dataset>> MakeArrayDataset(const DataRequest& request,
                                                          Arrays arrays);

}  // namespace lockstep
