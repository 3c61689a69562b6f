#include "nn/finish.h"

#include <algorithm>
#include <numeric>

#include "base/text.h"

namespace lockstep {
namespace {

// Marks, from the end, the nodes that lead to a `wanted` value or that `is_root` accepts.
template <typename IsRoot>
std::vector<bool> NodesLeadingTo(const Graph& graph, std::vector<bool>& wanted, IsRoot is_root) {
  std::vector<bool> marked(graph.nodes.size());
  for (size_t i = graph.nodes.size(); i-- > 0;) {
    const Node& node = graph.nodes[i];
    marked[i] =
        is_root(node) || std::ranges::any_of(node.outputs, [&](int id) { return wanted[id]; });
    for (const int id : node.inputs) wanted[id] = wanted[id] || marked[i];
  }
  return marked;
}

absl::Status CheckWeightsReachLoss(const ModelFile& file, const Graph& graph) {
  std::vector<bool> wanted(graph.values.size());
  const std::vector<bool> trained =
      NodesLeadingTo(graph, wanted, [](const Node& node) { return node.is_loss(); });
  // Of the steps of a cell, one is enough.
  std::vector<bool> is_trained(graph.tensors.size());
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    for (const int id : graph.nodes[i].tensors) is_trained[id] = is_trained[id] || trained[i];
  }
  bool any_weights = false;
  for (const Node& node : graph.nodes) {
    if (node.outputs.empty() || node.tensors.empty()) continue;
    any_weights = true;
    if (!is_trained[node.tensors[0]])
      return BadInput(
          file.Where(node.line), ", layer ", node.name, ": ",
          node.type == "cell" ? Quoted(graph.tensors[node.tensors[0]].name()) : "its output",
          " does not lead to the loss, so it could not be trained");
  }
  return any_weights ? absl::OkStatus()
                     : BadInput(file.path, ": the model has no weights to train");
}

absl::Status CheckIndicesStayIndices(const ModelFile& file, const Graph& graph) {
  std::vector<bool> is_index(graph.values.size());
  for (const GraphInput& input : graph.inputs) is_index[input.value] = input.index_limit > 0;
  for (const Node& node : graph.nodes) {
    for (int i = 0; i < std::ssize(node.inputs); ++i) {
      if (!is_index[node.inputs[i]] || i == node.layer->traits().index_input) continue;
      return BadInput(file.Where(node.line), ", ", node.name, ": it takes ",
                      Quoted(graph.values[node.inputs[i]].name),
                      " as real numbers, but elsewhere they are classes or ids");
    }
  }
  for (const int id : graph.outputs) {
    if (is_index[id])
      return BadInput(file.path, ": ", Quoted(graph.values[id].name),
                      " holds classes or ids, and cannot be an output");
  }
  return absl::OkStatus();
}

void DropUnused(Graph& graph) {
  std::vector<bool> wanted(graph.values.size());
  for (const int id : graph.outputs) wanted[id] = true;
  const std::vector<bool> used =
      NodesLeadingTo(graph, wanted, [](const Node& node) { return node.outputs.empty(); });
  std::vector<Node> nodes;
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    if (used[i]) nodes.push_back(std::move(graph.nodes[i]));
  }
  graph.nodes = std::move(nodes);
  std::erase_if(graph.inputs, [&](const GraphInput& input) { return !wanted[input.value]; });
}

void SortTensors(Graph& graph) {
  std::vector<int> order(graph.tensors.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](int id) {
    const proto::TensorSpec& tensor = graph.tensors[id];
    return std::tuple(tensor.kind() == proto::TensorSpec::TABLE, tensor.is_frozen(), tensor.kind());
  });
  std::vector<int> new_ids(order.size());
  decltype(graph.tensors) sorted;
  for (const int id : order) {
    new_ids[id] = sorted.size();
    *sorted.Add() = graph.tensors[id];
  }
  graph.tensors = std::move(sorted);
  for (Node& node : graph.nodes) {
    for (int& id : node.tensors) id = new_ids[id];
  }
}

}  // namespace

absl::Status FinishGraph(const ModelFile& file, bool has_scores, Graph& graph) {
  if (has_scores) RETURN_IF_ERROR(CheckWeightsReachLoss(file, graph));
  RETURN_IF_ERROR(CheckIndicesStayIndices(file, graph));
  DropUnused(graph);
  SortTensors(graph);
  return absl::OkStatus();
}

}  // namespace lockstep
