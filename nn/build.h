#pragma once

#include <map>
#include <string>

#include "nn/graph.h"
#include "nn/model_file.h"

namespace lockstep {

// The arrays that the data has, by the shape of one sample.
using DataShapes = std::map<std::string, Shape>;

struct BuildOptions {
  DataShapes data;
  // For want of real data: an input that `data` lacks gets its usual shape, and a target one that
  // fits.
  bool invent_missing = false;
  bool scores = true;  // False leaves out the loss and the metrics, and so needs no labels.
  std::vector<std::string> frozen;  // The prefixes of --freeze.
};

// Infers every shape. An error names the line, the layer, and the expected and the found shape.
absl::StatusOr<Graph> BuildGraph(const ModelFile& file, const BuildOptions& options);

}  // namespace lockstep
