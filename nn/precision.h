#pragma once

#include "nn/graph.h"

namespace lockstep {

// The graph for --dtype=bfloat16. A layer that prefers that type gets it, and one that takes either
// keeps it if all of its inputs have it. Conversions go between those and the other layers. The
// graph's inputs and outputs stay floats, and a gradient has its value's type.
Graph InBfloat16(Graph graph);

}  // namespace lockstep
