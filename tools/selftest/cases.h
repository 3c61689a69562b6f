#pragma once

#include <string>
#include <vector>

namespace lockstep {

// A small model around one kind of layer, at odd sizes. A layer with weights comes first, so that
// the gradient of the tested layer's input counts too.
struct LayerCase {
  std::string name;
  std::string model;
};

std::vector<LayerCase> LayerCases();

}  // namespace lockstep
