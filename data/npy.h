// NumPy's .npy format.

#pragma once

#include "data/array.h"
#include "data/companion.h"

namespace lockstep {

// The array points into `file`.
absl::StatusOr<Array> ParseNpy(const Bytes& file);

inline absl::StatusOr<Arrays> ReadNpy(const DataRequest& request) {
  return ReadWithCompanions(request, ParseNpy);
}

// What comes before the values of a float32 array.
std::string NpyHeader(const Shape& shape);

}  // namespace lockstep
