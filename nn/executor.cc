#include "nn/executor.h"

#include <glog/logging.h>

#include <algorithm>
#include <bit>
#include <map>
#include <set>

#include "absl/cleanup/cleanup.h"
#include "nn/fusion.h"
#include "nn/precision.h"
#include "protocol/half_pull.h"

namespace lockstep {
namespace {

bool IsTable(const Graph& graph, int tensor) {
  return graph.tensors[tensor].kind() == proto::TensorSpec::TABLE;
}

// Whether its sums are wanted in the array.
bool IsSummed(const Graph& graph, int tensor) {
  return !graph.tensors[tensor].is_frozen() && !IsTable(graph, tensor);
}

int64_t PieceSamples(const Graph& graph) {
  // Activations of this size and their gradients fit a core's second-level cache, or nearly.
  constexpr int64_t kPieceValues = 1 << 19;
  // Each piece reads all weights and adds up all gradients. That must stay a small part of its
  // work.
  constexpr int64_t kActivationsPerWeight = 4;
  int64_t activations = 1;
  int64_t weights = 0;
  for (const Node& node : graph.nodes) {
    const Layer::Traits traits = node.layer->traits();
    if (traits.couples_samples) return INT64_MAX;
    activations += traits.state_values_per_sample;
    for (const int id : node.outputs)
      activations += traits.works_in_place ? 0 : graph.values[id].size();
    for (const int id : node.tensors)
      weights += IsTable(graph, id) ? 0 : NumValues(graph.tensors[id].shape());
  }
  const uint64_t samples = std::max(kPieceValues, kActivationsPerWeight * weights) / activations;
  return static_cast<int64_t>(std::max<uint64_t>(1, std::bit_floor(samples)));
}

Graph Prepared(Graph graph, const Device& device, const Executor::Options& options) {
  if (!options.is_plain) graph = Fused(std::move(graph));
  if (options.is_bfloat16) return InBfloat16(std::move(graph));
  const bool folds = !options.is_plain && !options.training && device.FoldsNormalizations();
  return folds ? Folded(std::move(graph)) : std::move(graph);
}

}  // namespace

Executor::Executor(const Graph& graph, Device& device, Options options)
    : graph_(Prepared(graph, device, options)),
      device_(device),
      options_(std::move(options)),
      plan_(MemoryPlan::Of(graph_, options_.training,
                           !options_.is_plain && device.RedoesNormalizations())),
      piece_samples_(device.WantsSmallPieces() ? std::min(PieceSamples(graph_), options_.max_batch)
                                               : options_.max_batch) {}

absl::StatusOr<std::unique_ptr<Executor>> Executor::Make(const Graph& graph, Device& device,
                                                         Options options) {
  std::unique_ptr<Executor> executor(new Executor(graph, device, std::move(options)));
  RETURN_IF_ERROR(executor->AllocateAll());
  RETURN_IF_ERROR(executor->PlanSums());
  executor->PlanRounding();
  return executor;
}

absl::StatusOr<DevicePtr> Executor::Allocate(int64_t values) {
  if (values == 0) return DevicePtr();
  ASSIGN_OR_RETURN(allocations_.emplace_back(), device_.Allocate(values));
  return allocations_.back().ptr;
}

absl::Status Executor::AllocateAll() {
  ASSIGN_OR_RETURN(buffers_, Allocate(plan_.total_values * piece_samples_));
  values_.resize(graph_.values.size());
  for (const Node& node : graph_.nodes) {
    Pass& pass = passes_.emplace_back(&device_.kernels());
    const Layer::Traits traits = node.layer->traits();
    ASSIGN_OR_RETURN(pass.state, Allocate(traits.state_values +
                                          traits.state_values_per_sample * piece_samples_));
    const bool looks_up = !node.tensors.empty() && IsTable(graph_, node.tensors[0]);
    node_lookups_.push_back(looks_up ? static_cast<int>(lookups_.size()) : -1);
    if (!looks_up) continue;
    const auto input = std::ranges::find(graph_.inputs, node.inputs[0], &GraphInput::value);
    Lookup& lookup = lookups_.emplace_back(node.tensors[0], input - graph_.inputs.begin(),
                                           graph_.values[node.outputs[0]].size());
    ASSIGN_OR_RETURN(lookup.rows, Allocate(lookup.values_per_sample * options_.max_batch));
    if (graph_.tensors[lookup.tensor].is_frozen()) continue;
    ASSIGN_OR_RETURN(lookup.gradients, Allocate(lookup.values_per_sample * options_.max_batch));
  }
  return absl::OkStatus();
}

absl::Status Executor::PlanSums() {
  sum_plans_.resize(graph_.nodes.size());
  std::map<int, size_t> last_writers;
  int64_t end_of_sums = 0;
  int64_t end_of_weights = 0;  // That the nodes so far write, and so will write after the next.
  int64_t most_unwanted = 0;
  bool has_adds = piece_samples_ < options_.max_batch;
  for (size_t n = 0; n < graph_.nodes.size(); ++n) {
    if (!plan_.nodes[n].runs_backward || node_lookups_[n] >= 0) continue;
    const int64_t unfinished = end_of_weights;
    int64_t unwanted = 0;
    for (const int id : graph_.nodes[n].tensors) {
      const Range range = options_.tensor_ranges[id];
      if (!IsSummed(graph_, id)) {
        unwanted += RoundUp(range.size(), kArrayAlignValues);
        continue;
      }
      if (last_writers.contains(id)) has_adds = sum_plans_[last_writers[id]].adds = true;
      last_writers[id] = n;
      end_of_sums = std::max(end_of_sums, range.end);
      if (graph_.tensors[id].kind() != proto::TensorSpec::WEIGHT) continue;
      int64_t& begin = sum_plans_[n].completes_from;
      begin = std::min(begin, std::max(range.begin, unfinished));
      end_of_weights = std::max(end_of_weights, range.end);
    }
    most_unwanted = std::max(most_unwanted, unwanted);
    passes_[n].is_frozen =
        std::ranges::none_of(graph_.nodes[n].tensors, std::bind_front(IsSummed, std::cref(graph_)));
  }
  ASSIGN_OR_RETURN(piece_sums_, Allocate(has_adds ? end_of_sums : 0));
  ASSIGN_OR_RETURN(unwanted_sums_, Allocate(most_unwanted));
  return absl::OkStatus();
}

// A convolution in bfloat16 rounds its own weights.
void Executor::PlanRounding() {
  std::set<int> rounded;
  for (const Node& node : graph_.nodes) {
    std::vector<Range>& ranges = roundings_.emplace_back();
    if (!options_.is_bfloat16 || node.layer->traits().precision == Layer::kPrefersBfloat16)
      continue;
    for (const int id : node.tensors) {
      if (IsRoundedInBfloat16(graph_.tensors[id]) && rounded.insert(id).second)
        ranges.push_back(options_.tensor_ranges[id]);
    }
  }
}

Pass& Executor::PlaceValues(size_t node) {
  Pass& pass = passes_[node];
  pass.inputs.clear();
  pass.outputs.clear();
  for (const int id : graph_.nodes[node].inputs) pass.inputs.push_back(values_[id]);
  for (const int id : graph_.nodes[node].outputs) pass.outputs.push_back(values_[id]);
  return pass;
}

void Executor::PlaceSums(const Node& node, DevicePtr sums, Pass& pass) const {
  pass.tensor_sums.clear();
  int64_t unwanted = 0;
  for (const int id : node.tensors) {
    const Range range = options_.tensor_ranges[id];
    const bool is_summed = IsSummed(graph_, id);
    pass.tensor_sums.push_back(is_summed ? sums + range.begin : unwanted_sums_ + unwanted);
    if (!is_summed) unwanted += RoundUp(range.size(), kArrayAlignValues);
  }
}

absl::Status Executor::Train(const Batch& batch, DevicePtr tensors, DevicePtr sums,
                             Listener& listener) {
  CHECK(options_.training);
  return Run(batch, /*training=*/true, tensors, sums, listener, {});
}

absl::Status Executor::Evaluate(const Batch& batch, DevicePtr tensors, DevicePtr sums,
                                Listener& listener, const std::vector<DevicePtr>& outputs) {
  return Run(batch, /*training=*/false, tensors, sums, listener, outputs);
}

absl::Status Executor::Run(const Batch& batch, bool training, DevicePtr tensors, DevicePtr sums,
                           Listener& listener, const std::vector<DevicePtr>& outputs) {
  CHECK(batch.size > 0 && batch.size <= options_.max_batch);
  device_.kernels().HoldWeights(!options_.is_plain);
  const absl::Cleanup release = [&] { device_.kernels().HoldWeights(false); };
  for (int64_t first = 0; first < batch.size; first += piece_samples_) {
    const Range piece = {first, std::min(batch.size, first + piece_samples_)};
    RETURN_IF_ERROR(Forward(batch, piece, training, tensors, listener));
    for (size_t i = 0; i < outputs.size(); ++i) {
      const int64_t size = graph_.values[graph_.outputs[i]].size();
      device_.kernels().Copy(piece.size() * size, values_[graph_.outputs[i]],
                             outputs[i] + first * size);
    }
    RETURN_IF_ERROR(Backward(training, sums, /*accumulate=*/first > 0,
                             training && piece.end == batch.size ? &listener : nullptr));
  }
  return listener.SumsComplete(0);
}

absl::Status Executor::Forward(const Batch& batch, Range piece, bool training, DevicePtr tensors,
                               Listener& listener) {
  for (size_t i = 0; i < graph_.inputs.size(); ++i) {
    const int id = graph_.inputs[i].value;
    values_[id] = batch.inputs[i] + piece.begin * graph_.values[id].size();
  }
  for (size_t n = 0; n < graph_.nodes.size(); ++n) {
    const Node& node = graph_.nodes[n];
    for (const int id : node.outputs) values_[id] = BufferAt(plan_.value_buffers[id], id);
    Pass& pass = PlaceValues(n);
    pass.batch = piece.size();
    if (!node.outputs.empty())
      pass.output_values = pass.batch * graph_.values[node.outputs[0]].size();
    pass.training = training;
    pass.keys = batch.keys + 2 * piece.begin;
    pass.tensors.clear();
    int64_t end = 0;
    for (const int id : node.tensors) {
      pass.tensors.push_back(tensors + options_.tensor_ranges[id].begin);
      if (IsSummed(graph_, id)) end = std::max(end, options_.tensor_ranges[id].end);
    }
    if (node_lookups_[n] >= 0) {
      const Lookup& lookup = lookups_[node_lookups_[n]];
      pass.tensors = {lookup.rows + piece.begin * lookup.values_per_sample};
      pass.tensor_sums = {lookup.gradients + piece.begin * lookup.values_per_sample};
    } else if (end > 0) {
      RETURN_IF_ERROR(listener.NeedTensors(end));
    }
    for (const Range range :
         std::span(roundings_[n]).first(piece.begin == 0 ? roundings_[n].size() : 0))
      pass.kernels->Round(range.size(), tensors + range.begin, tensors + range.begin);
    node.layer->Forward(pass);
  }
  return absl::OkStatus();
}

absl::Status Executor::Backward(bool training, DevicePtr sums, bool accumulate,
                                Listener* listener) {
  Kernels& kernels = device_.kernels();
  for (size_t n = graph_.nodes.size(); n-- > 0;) {
    const Node& node = graph_.nodes[n];
    const MemoryPlan::NodePlan& step = plan_.nodes[n];
    if (!(training ? step.runs_backward : node.outputs.empty())) continue;
    for (const auto [redone, buffer] : step.redos) {
      const int id = graph_.nodes[redone].outputs[0];
      values_[id] = BufferAt(buffer, id);
      graph_.nodes[redone].layer->Redo(PlaceValues(redone));
    }
    Pass& pass = PlaceValues(n);
    pass.output_gradients.clear();
    pass.input_gradients.clear();

    for (size_t i = 0; i < node.outputs.size(); ++i)
      pass.output_gradients.push_back(BufferAt(step.output_gradients[i], node.outputs[i]));
    for (size_t i = 0; i < node.inputs.size(); ++i)
      pass.input_gradients.push_back(training ? BufferAt(step.input_gradients[i], node.inputs[i])
                                              : DevicePtr());
    const bool adds = accumulate || sum_plans_[n].adds;
    if (node_lookups_[n] < 0) PlaceSums(node, adds ? piece_sums_ : sums, pass);
    node.layer->Backward(pass);

    for (size_t i = 0; training && i < node.inputs.size(); ++i) {
      const DevicePtr total = BufferAt(step.add_to[i], node.inputs[i]);
      if (total)
        kernels.Add(pass.batch * graph_.values[node.inputs[i]].size(), total,
                    pass.input_gradients[i], total);
    }
    for (const int id : node.tensors) {
      const Range range = options_.tensor_ranges[id];
      if (adds && IsSummed(graph_, id))
        kernels.Add(range.size(), sums + range.begin, piece_sums_ + range.begin,
                    sums + range.begin);
    }
    if (listener != nullptr && sum_plans_[n].completes_from != INT64_MAX)
      RETURN_IF_ERROR(listener->SumsComplete(sum_plans_[n].completes_from));
  }
  return absl::OkStatus();
}

}  // namespace lockstep
