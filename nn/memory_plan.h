#pragma once

#include <vector>

#include "nn/graph.h"

namespace lockstep {

// Which buffer holds each value and each gradient of a graph. A layer that can work in place does,
// where nothing else needs its input. A gradient's buffer is reused once the gradient has been
// read.
struct MemoryPlan {
  static constexpr int kNone = -1;

  static MemoryPlan Of(const Graph& graph, bool training);

  struct NodePlan {
    bool runs_backward = false;
    std::vector<int> output_gradients;
    std::vector<int> input_gradients;
    // Where an input has a gradient from a later layer already: its buffer, to add the new one to.
    std::vector<int> add_to;
  };

  std::vector<int64_t> buffer_values;  // For one sample.
  std::vector<int> value_buffers;      // kNone for the graph's inputs, which the caller holds.
  std::vector<NodePlan> nodes;
};

}  // namespace lockstep
