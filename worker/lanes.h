// A worker's devices, and which of them adds up which slices.

#pragma once

#include <memory>
#include <vector>

#include "feed/engine.h"
#include "kvstore/tree.h"

namespace lockstep {

// One device with its copy of the model.
struct Lane {
  Device* device = nullptr;
  Engine engine;
  std::vector<DeviceBuffer> spare_sums;  // For partial sums, beside the engine's own.
  Event uploaded;                        // The last weights.
  Event downloaded;                      // The last gradients.
};

// A sum over some slices, laid out like the tensors.
struct PartialSum {
  Lane* lane = nullptr;
  DevicePtr values;
};

// One slice of a step, and what follows from it in the tree. Adds and pushes are done chunk by
// chunk, as the slice's backward pass produces them.
struct Leaf {
  struct Add {
    PartialSum left;  // Gets the sum.
    PartialSum right;
    DevicePtr landing;  // If `right` is on another device: where on the left one it is copied to.
  };

  int slice = 0;
  PartialSum sums;  // Where its pass writes.
  std::vector<Add> adds;
  std::optional<TreeNode> pushes;  // The node that it completes,
  PartialSum result;               // and where that node's sum then is.
};

// The leaves of this worker's slices in one step, in order. `slice_lanes` has the lane of each of
// its slices; a lane has a run of neighbours. Spare sums that the lanes lack are allocated.
absl::StatusOr<std::vector<Leaf>> PlanLeaves(const std::vector<SliceOwner>& owners,
                                             const std::vector<Lane*>& slice_lanes,
                                             int64_t total_values);

}  // namespace lockstep
