#pragma once

#include "nn/graph.h"

namespace lockstep {

// A graph with the same results, tensors and numbers of values, that passes over memory less often.
//
// A BatchNorm takes in a sum of two and a ReLU that follow it. A ReLU goes behind a maximum pool
// that follows it, where it has fewer values. Neither happens if anything else reads the value in
// between.
Graph Fused(Graph graph);

// For inference alone: a convolution takes in a BatchNorm that follows it, with all that the
// BatchNorm has taken in.
Graph Folded(Graph graph);

}  // namespace lockstep
