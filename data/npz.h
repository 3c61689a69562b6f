// NumPy's .npz format: a zip archive of .npy files, compressed or not.

#pragma once

#include "data/array.h"
#include "data/dataset.h"

namespace lockstep {

// Unpacks the arrays that are wanted, and ignores the others.
absl::StatusOr<Arrays> ParseNpz(const Bytes& file, const std::vector<DataRequest::Wanted>& wanted);

absl::StatusOr<Arrays> ReadNpz(const DataRequest& request);

}  // namespace lockstep
