#include "nn/memory_plan.h"

#include <algorithm>
#include <map>
#include <utility>

namespace lockstep {
namespace {

constexpr int kNone = MemoryPlan::kNone;

// Cuts buffers from one array. Neighbours that are given back join up again.
class BufferPool {
 public:
  explicit BufferPool(MemoryPlan& plan) : plan_(plan) {}

  // From the smallest gap that is large enough, or else from the end.
  int Take(int64_t values) {
    const int64_t size = RoundUp(values, kArrayAlignValues);
    auto best = gaps_.begin();
    for (auto gap = gaps_.begin(); gap != gaps_.end(); ++gap) {
      if (best->second < size || (gap->second >= size && gap->second < best->second)) best = gap;
    }
    const auto [begin, room] = *best;
    gaps_.erase(best);
    if (room > size) gaps_[begin + size] = room - size;
    plan_.total_values = std::max(plan_.total_values, begin + size);
    plan_.buffers.push_back({begin, begin + size});
    return static_cast<int>(plan_.buffers.size()) - 1;
  }

  void Give(int buffer) {
    if (buffer == kNone) return;
    Range gap = plan_.buffers[buffer];
    if (const auto after = gaps_.extract(gap.end)) gap.end += after.mapped();
    if (auto before = gaps_.lower_bound(gap.begin); before != gaps_.begin()) {
      --before;
      if (before->first + before->second == gap.begin) gap.begin = before->first;
    }
    gaps_[gap.begin] = gap.size();
  }

 private:
  MemoryPlan& plan_;
  std::map<int64_t, int64_t> gaps_ = {{0, INT64_MAX}};  // Sizes, by where they begin.
};

// The values that a node's backward pass reads.
std::vector<int> ReadBackward(const Node& node) {
  const Layer::Traits traits = node.layer->traits();
  std::vector<int> ids = node.inputs;
  ids.resize(std::min(ids.size(), traits.backward_inputs));
  if (traits.backward_reads_output) ids.insert(ids.end(), node.outputs.begin(), node.outputs.end());
  return ids;
}

// Goes through the nodes as the two passes will.
class Planner {
 public:
  Planner(const Graph& graph, bool training, bool redoes, MemoryPlan& plan)
      : graph_(graph),
        training_(training),
        plan_(plan),
        pool_(plan),
        redone_by_(graph.values.size(), kNone),
        is_kept_(graph.values.size()),
        held_(graph.values.size(), kNone),
        gradients_(graph.values.size(), kNone) {
    plan.value_buffers = held_;
    plan.nodes.resize(graph.nodes.size());
    if (training) FindKept(redoes);
  }

  // Losses and metrics read their inputs at the very end.
  void Forward() {
    const std::vector<int> readers = graph_.CountReaders();
    std::vector<int> unread = readers;
    std::vector<bool> overwritable(graph_.values.size());
    for (const Node& node : graph_.nodes) {
      const Layer::Traits traits = node.layer->traits();
      in_place_.push_back(traits.works_in_place && overwritable[node.inputs[0]] &&
                          readers[node.inputs[0]] == 1);
      for (const int id : node.outputs) {
        plan_.value_buffers[id] = held_[id] =
            in_place_.back() ? LetGo(node.inputs[0]) : pool_.Take(graph_.values[id].words());
        overwritable[id] = !traits.backward_reads_output;
      }
      if (node.outputs.empty()) continue;
      for (const int id : node.inputs) {
        if (--unread[id] == 0 && !is_kept_[id]) pool_.Give(LetGo(id));
      }
    }
  }

  void Backward() {
    for (size_t n = graph_.nodes.size(); n-- > 0;) {
      PlanGradients(n);
      for (const int id : graph_.nodes[n].outputs) pool_.Give(LetGo(id));
    }
  }

 private:
  int LetGo(int value) { return std::exchange(held_[value], kNone); }

  void FindKept(bool redoes) {
    for (size_t n = graph_.nodes.size(); n-- > 0;) {
      const Node& node = graph_.nodes[n];
      for (const int id : ReadBackward(node)) is_kept_[id] = true;
      if (!redoes || !node.layer->traits().can_redo || !is_kept_[node.outputs[0]]) continue;
      is_kept_[node.outputs[0]] = false;
      redone_by_[node.outputs[0]] = static_cast<int>(n);
      for (const int id : node.inputs) is_kept_[id] = true;
    }
  }

  // Makes again those of `values` that have been let go, and before them what they are made from.
  void PlanRedos(std::vector<int> values, std::vector<MemoryPlan::Redo>& redos) {
    while (!values.empty()) {
      const int id = values.back();
      values.pop_back();
      if (held_[id] != kNone || redone_by_[id] == kNone) continue;
      held_[id] = pool_.Take(graph_.values[id].words());
      redos.push_back({redone_by_[id], held_[id]});
      const std::vector<int>& inputs = graph_.nodes[redone_by_[id]].inputs;
      values.insert(values.end(), inputs.begin(), inputs.end());
    }
    std::ranges::sort(redos, {}, &MemoryPlan::Redo::node);
  }

  void PlanGradients(size_t n) {
    const Node& node = graph_.nodes[n];
    MemoryPlan::NodePlan& step = plan_.nodes[n];
    for (const int id : node.outputs) step.output_gradients.push_back(gradients_[id]);
    step.input_gradients.assign(node.inputs.size(), kNone);
    step.add_to = step.input_gradients;
    const bool passes_gradients =
        (training_ && node.is_loss()) ||
        std::ranges::count(step.output_gradients, kNone) < std::ssize(node.outputs);
    step.runs_backward = passes_gradients || node.outputs.empty();
    if (!passes_gradients) return;
    PlanRedos(ReadBackward(node), step.redos);
    std::vector<int> done = step.output_gradients;
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      const int id = node.inputs[i];
      if (!graph_.values[id].needs_gradient) continue;
      step.input_gradients[i] = i == 0 && in_place_[n] ? std::exchange(done[0], kNone)
                                                       : pool_.Take(graph_.values[id].words());
      step.add_to[i] = gradients_[id];
      if (gradients_[id] == kNone) {
        gradients_[id] = step.input_gradients[i];
      } else {
        done.push_back(step.input_gradients[i]);
      }
    }
    for (const int buffer : done) pool_.Give(buffer);
  }

  const Graph& graph_;
  const bool training_;
  MemoryPlan& plan_;
  BufferPool pool_;
  std::vector<bool> in_place_;  // By node. The others are by value.
  std::vector<int> redone_by_;
  std::vector<bool> is_kept_;  // For the backward pass.
  std::vector<int> held_;
  std::vector<int> gradients_;
};

}  // namespace

MemoryPlan MemoryPlan::Of(const Graph& graph, bool training, bool redoes) {
  MemoryPlan plan;
  Planner planner(graph, training, redoes, plan);
  planner.Forward();
  planner.Backward();
  return plan;
}

}  // namespace lockstep
