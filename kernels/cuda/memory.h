#pragma once

#include <map>

#include "kernels/cuda/context.h"

namespace lockstep::cuda {

// One GPU's memory. Nothing that it hands out is zeroed, and all of it starts at a multiple of 256
// bytes. A lack of memory is a failure of the context and gives a null pointer. It is never a
// reason to compute in another way, since the bits would then depend on what else uses the GPU.
class Memory {
 public:
  // Arrays that share a buffer each take a multiple of this many values.
  static constexpr int64_t kAlignValues = 64;

  // `context` must outlive it, and it must outlive its buffers.
  explicit Memory(Context& context);
  Memory(const Memory&) = delete;

  DeviceBuffer Allocate(int64_t values);

  // For the kernels that are queued before the next call.
  DevicePtr Workspace(int64_t values) { return Grow(workspace_, values); }
  DevicePtr Widened(int64_t values) { return Grow(widened_, values); }  // A second one.
  void DropWorkspace() { workspace_ = widened_ = {}; }

  // What a library keeps from a layer's forward pass to its backward pass. `owner` is an address in
  // the layer's own state, and this lives as long as the buffer around that address. Asking for
  // more than before loses the content.
  DevicePtr KeptFor(DevicePtr owner, int64_t values) { return Grow(kept_[owner.as()], values); }

  // For sums in several passes: two arrays of kPartialValues, one after the other.
  static constexpr int64_t kPartialValues = 1 << 20;
  DevicePtr partial_sums() const { return partial_sums_.ptr; }

 private:
  struct Growing {
    DeviceBuffer buffer;
    int64_t values = 0;
  };

  DevicePtr Grow(Growing& growing, int64_t values);
  void Free(float* start, int64_t values);

  Context& context_;
  std::map<const float*, Growing> kept_;  // Before the buffers, since Free reads it.
  Growing workspace_;
  Growing widened_;
  DeviceBuffer partial_sums_;
  DeviceBuffer for_cublas_;
};

}  // namespace lockstep::cuda
