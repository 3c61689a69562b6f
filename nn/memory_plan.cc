#include "nn/memory_plan.h"

#include <algorithm>
#include <map>

namespace lockstep {
namespace {

constexpr int kNone = MemoryPlan::kNone;

class BufferPool {
 public:
  explicit BufferPool(std::vector<int64_t>& sizes) : sizes_(sizes) {}

  // The smallest free buffer that is large enough, or else the largest, grown.
  int Take(int64_t values) {
    if (free_.empty()) {
      sizes_.push_back(values);
      return static_cast<int>(sizes_.size()) - 1;
    }
    auto entry = free_.lower_bound(values);
    if (entry == free_.end()) --entry;
    const int buffer = free_.extract(entry).mapped();
    sizes_[buffer] = std::max(sizes_[buffer], values);
    return buffer;
  }

  void Give(int buffer) {
    if (buffer != kNone) free_.emplace(sizes_[buffer], buffer);
  }

 private:
  std::vector<int64_t>& sizes_;
  std::multimap<int64_t, int> free_;
};

// Returns which nodes work in place. Without a backward pass, a value's buffer is free once its
// last reader has run; losses and metrics read theirs at the very end.
std::vector<bool> PlanValues(const Graph& graph, bool training, MemoryPlan& plan) {
  std::vector<int> readers(graph.values.size());
  for (const Node& node : graph.nodes) {
    for (const int id : node.inputs) ++readers[id];
  }
  for (const int id : graph.outputs) ++readers[id];
  std::vector<int> unread = readers;
  std::vector<bool> overwritable(graph.values.size());
  std::vector<bool> in_place;
  BufferPool pool(plan.buffer_values);
  plan.value_buffers.assign(graph.values.size(), kNone);
  for (const Node& node : graph.nodes) {
    const Layer::Traits traits = node.layer->traits();
    in_place.push_back(traits.works_in_place && overwritable[node.inputs[0]] &&
                       readers[node.inputs[0]] == 1);
    for (const int id : node.outputs) {
      plan.value_buffers[id] =
          in_place.back() ? plan.value_buffers[node.inputs[0]] : pool.Take(graph.values[id].size());
      overwritable[id] = !traits.backward_reads_output;
    }
    if (training || node.outputs.empty()) continue;
    for (size_t i = in_place.back() ? 1 : 0; i < node.inputs.size(); ++i) {
      if (--unread[node.inputs[i]] == 0) pool.Give(plan.value_buffers[node.inputs[i]]);
    }
  }
  return in_place;
}

}  // namespace

MemoryPlan MemoryPlan::Of(const Graph& graph, bool training) {
  MemoryPlan plan;
  const std::vector<bool> in_place = PlanValues(graph, training, plan);
  plan.nodes.resize(graph.nodes.size());
  std::vector<int> gradients(graph.values.size(), kNone);
  BufferPool pool(plan.buffer_values);
  for (size_t n = graph.nodes.size(); n-- > 0;) {
    const Node& node = graph.nodes[n];
    NodePlan& step = plan.nodes[n];
    for (const int id : node.outputs) step.output_gradients.push_back(gradients[id]);
    step.input_gradients.assign(node.inputs.size(), kNone);
    step.add_to = step.input_gradients;
    const bool passes_gradients =
        (training && node.is_loss()) ||
        std::ranges::count(step.output_gradients, kNone) < std::ssize(node.outputs);
    step.runs_backward = passes_gradients || node.outputs.empty();
    if (!passes_gradients) continue;
    std::vector<int> done = step.output_gradients;
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      const int id = node.inputs[i];
      if (!graph.values[id].needs_gradient) continue;
      step.input_gradients[i] = i == 0 && in_place[n] ? std::exchange(done[0], kNone)
                                                      : pool.Take(graph.values[id].size());
      step.add_to[i] = gradients[id];
      if (gradients[id] == kNone) {
        gradients[id] = step.input_gradients[i];
      } else {
        done.push_back(step.input_gradients[i]);
      }
    }
    for (const int buffer : done) pool.Give(buffer);
  }
  return plan;
}

}  // namespace lockstep
