#include "nn/precision.h"

#include <algorithm>
#include <map>
#include <utility>

namespace lockstep {
namespace {

class ConversionLayer : public Layer {
 public:
  Traits traits() const override { return {.backward_inputs = 0}; }
  void Forward(const Pass& pass) const override {
    pass.kernels->Round(pass.output_values, pass.inputs[0], pass.outputs[0]);
  }
  void Backward(const Pass& pass) const override {
    pass.kernels->Round(pass.output_values, pass.output_gradients[0], pass.input_gradients[0]);
  }
};

}  // namespace

Graph InBfloat16(Graph graph) {
  std::map<int, int> twins;  // Of the other type.
  const auto is_bfloat16 = [&](int id) { return graph.values[id].is_bfloat16; };
  const auto convert = [&](int& id, bool to_bfloat16) {
    if (is_bfloat16(id) == to_bfloat16) return;
    const auto [twin, is_new] = twins.try_emplace(id, std::ssize(graph.values));
    if (is_new) {
      graph.values.push_back(Value(graph.values[id]));
      graph.values.back().is_bfloat16 = to_bfloat16;
      graph.nodes.push_back({.layer = std::make_shared<ConversionLayer>(),
                             .inputs = {id},
                             .outputs = {twin->second}});
    }
    id = twin->second;
  };
  for (Node& node : std::exchange(graph.nodes, {})) {
    const Layer::Precision precision = node.layer->traits().precision;
    const bool gets_it =
        precision == Layer::kPrefersBfloat16 ||
        (precision == Layer::kEither && std::ranges::all_of(node.inputs, is_bfloat16));
    for (int& id : node.inputs) convert(id, gets_it);
    for (const int id : node.outputs) graph.values[id].is_bfloat16 = gets_it;
    graph.nodes.push_back(std::move(node));
  }
  for (int& id : graph.outputs) convert(id, /*to_bfloat16=*/false);
  return graph;
}

}  // namespace lockstep
