#include "nn/fusion.h"

#include <algorithm>

namespace lockstep {
namespace {

class Fuser {
 public:
  explicit Fuser(Graph& graph)
      : graph_(graph), readers_(graph.CountReaders()), makers_(graph.values.size()) {}

  void Fuse() {
    for (Node& node : graph_.nodes) {
      const Layer::Role role = node.layer->traits().role;
      if (role == Layer::kSumOfTwo || role == Layer::kRelu) JoinToMaker(node, role);
      if (role == Layer::kMaxPool) PoolFirst(node);
      for (const int id : node.outputs) makers_[id] = &node;
    }
    DropJoined();
  }

  void Fold() {
    for (Node& node : graph_.nodes) {
      FoldIntoMaker(node);
      for (const int id : node.outputs) makers_[id] = &node;
    }
    DropJoined();
  }

 private:
  void DropJoined() {
    std::erase_if(graph_.nodes, [](const Node& node) { return node.layer == nullptr; });
  }

  // Null unless one node makes the value and one reads it.
  Node* SoleMaker(int value) const { return readers_[value] == 1 ? makers_[value] : nullptr; }

  // The joint node runs in the later one's place, where the other term of a sum is ready.
  void JoinToMaker(Node& node, Layer::Role role) {
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      Node* maker = SoleMaker(node.inputs[i]);
      auto layer = maker == nullptr ? nullptr : maker->layer->FollowedBy(role);
      if (layer == nullptr) continue;
      Node joint = std::exchange(*maker, {});
      joint.layer = std::move(layer);
      joint.outputs = node.outputs;
      if (role == Layer::kSumOfTwo) joint.inputs.push_back(node.inputs[1 - i]);
      node = std::move(joint);
      return;
    }
  }

  void FoldIntoMaker(Node& node) {
    Node* maker = node.inputs.empty() ? nullptr : SoleMaker(node.inputs[0]);
    const std::optional<ConvSpec> conv = maker == nullptr ? std::nullopt : maker->layer->AsConv();
    auto layer = conv ? node.layer->After(*conv, maker->tensors.size() > 1) : nullptr;
    if (layer == nullptr) return;
    node.layer = std::move(layer);
    node.inputs[0] = maker->inputs[0];
    node.tensors.insert(node.tensors.begin(), maker->tensors.begin(), maker->tensors.end());
    *maker = {};
  }

  void PoolFirst(Node& pool) {
    const int between = pool.inputs[0];
    Node* relu = SoleMaker(between);
    if (relu == nullptr || relu->layer->traits().role != Layer::kRelu) return;
    graph_.values[between] = graph_.values[pool.outputs[0]];
    std::swap(relu->layer, pool.layer);
  }

  Graph& graph_;
  const std::vector<int> readers_;
  std::vector<Node*> makers_;
};

}  // namespace

Graph Fused(Graph graph) {
  Fuser(graph).Fuse();
  return graph;
}

Graph Folded(Graph graph) {
  Fuser(graph).Fold();
  return graph;
}

}  // namespace lockstep
