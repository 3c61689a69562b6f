#pragma once

#include "kernels/cuda/cudnn_way.h"

namespace lockstep::cuda {

enum class ConvPass : uint8_t { kForward, kBackwardData, kBackwardWeights };

// A way for each algorithm that cuDNN's heuristics offer for one pass, in their order, or why there
// is none. The heuristics time nothing, so the same GPU always gets the same list. Each way serves
// that pass only, and needs its arrays aligned to 16 bytes.
absl::StatusOr<CudnnWays> ConvWays(const OwnKernels& own, const ConvSpec& spec, ConvPass pass,
                                   bool is_bfloat16 = false);

// PyTorch's tracker reports wrong 3-D convolutions in TF32 with these versions of cuDNN.
constexpr bool HasWrongTf32In3d(size_t cudnn_version) {
  return cudnn_version >= 91002 && cudnn_version < 91600;
}

}  // namespace lockstep::cuda
