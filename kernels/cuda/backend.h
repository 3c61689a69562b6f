#pragma once

#include "kernels/cuda/errors.h"

namespace lockstep::cuda {

// What the answer of cudaGetDeviceCount means to a user. `count` is unwritten unless it succeeded.
absl::Status ExplainDeviceCount(cudaError_t code, int count);

}  // namespace lockstep::cuda
