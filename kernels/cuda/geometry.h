// How Lockstep's own CUDA kernels are laid over a GPU.
//
// A kernel is a struct whose call operator does item i of `count` independent items. The threads of
// a bounded grid stride over the items. There is no shared memory and there are no atomics, so
// results do not depend on the order of threads, and tests can run the very same code on the host.

#pragma once

#include <algorithm>
#include <cstdint>

#include "base/cuda_mark.h"

namespace lockstep::cuda {

inline constexpr int kBlockThreads = 256;
inline constexpr int64_t kMaxBlocks = 8192;

inline int BlocksFor(int64_t count) {
  return static_cast<int>(std::min(kMaxBlocks, (count + kBlockThreads - 1) / kBlockThreads));
}

template <typename Kernel>
LOCKSTEP_HOST_DEVICE void RunThread(const Kernel& kernel, int64_t count, int blocks, int block,
                                    int thread) {
  for (int64_t i = int64_t{block} * kBlockThreads + thread; i < count;
       i += int64_t{blocks} * kBlockThreads)
    kernel(i);
}

}  // namespace lockstep::cuda
