#pragma once

#include "data/dataset.h"

namespace lockstep {

// The part of `whole` that --val_split holds out, or for training the rest. The seed chooses the
// samples. A series gives its last rows, and loses the windows that would have rows of both parts.
absl::StatusOr<std::unique_ptr<Dataset>> SplitDataset(const DataRequest& request,
                                                      std::unique_ptr<Dataset> whole);

}  // namespace lockstep
