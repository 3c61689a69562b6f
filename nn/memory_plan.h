#pragma once

#include <vector>

#include "nn/graph.h"

namespace lockstep {

// Which buffer holds each value and each gradient of a graph. A layer that can work in place does,
// where nothing else needs its input. A buffer is used again once its last reader has run.
struct MemoryPlan {
  static constexpr int kNone = -1;

  // If it `redoes`, a value that its layer can make again is not kept for the backward pass.
  static MemoryPlan Of(const Graph& graph, bool training, bool redoes);

  struct Redo {
    int node = 0;
    int buffer = 0;  // That holds its output from then on.
  };

  struct NodePlan {
    bool runs_backward = false;
    std::vector<Redo> redos;  // Before it does.
    std::vector<int> output_gradients;
    std::vector<int> input_gradients;
    // Where an input has a gradient from a later layer already: its buffer, to add the new one to.
    std::vector<int> add_to;
  };

  // For one sample. Buffers that are never in use together may overlap.
  int64_t total_values = 0;
  std::vector<Range> buffers;
  // In the forward pass. kNone for the graph's inputs, which the caller holds.
  std::vector<int> value_buffers;
  std::vector<NodePlan> nodes;
};

}  // namespace lockstep
