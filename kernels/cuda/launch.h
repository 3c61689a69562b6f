#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace lockstep::cuda {

// Queues one of Lockstep's own kernels. launch.cu, the only file that nvcc compiles, lists them.
template <typename Kernel>
cudaError_t LaunchOn(cudaStream_t stream, int64_t count, const Kernel& kernel);

}  // namespace lockstep::cuda
