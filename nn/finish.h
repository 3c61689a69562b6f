#pragma once

#include "nn/graph.h"
#include "nn/model_file.h"

namespace lockstep {

// Checks the graph as a whole, drops the nodes and inputs that nothing uses, and sorts the tensors.
absl::Status FinishGraph(const ModelFile& file, bool has_scores, Graph& graph);

}  // namespace lockstep
