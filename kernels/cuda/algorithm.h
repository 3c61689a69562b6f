#pragma once

#include <cudnn.h>

#include <optional>
#include <span>

namespace lockstep::cuda {

// The first of cuDNN's candidates, which come fastest first, that fits `workspace_bytes`. Without
// `fast_math` it must also be deterministic and leave the tensor cores, and so TF32, alone.
template <typename Candidate>
std::optional<decltype(Candidate::algo)> ChooseAlgorithm(std::span<const Candidate> candidates,
                                                         size_t workspace_bytes, bool fast_math) {
  for (const Candidate& candidate : candidates) {
    const bool is_exact =
        candidate.determinism == CUDNN_DETERMINISTIC &&
        (candidate.mathType == CUDNN_FMA_MATH || candidate.mathType == CUDNN_DEFAULT_MATH);
    if (candidate.status == CUDNN_STATUS_SUCCESS && candidate.memory <= workspace_bytes &&
        (fast_math || is_exact))
      return candidate.algo;
  }
  return std::nullopt;
}

}  // namespace lockstep::cuda
