#pragma once

#include <memory>
#include <vector>

#include "kernels/device.h"
#include "nn/graph.h"
#include "nn/memory_plan.h"

namespace lockstep {

// Runs a graph on a device. All memory is allocated when it is made.
//
// The tensors lie in one array on the device, and their sums over the samples in another like it.
// On a CPU, where no layer couples its samples, a batch runs in pieces that stay in the cache.
// Their size depends on the graph alone, so it is part of what makes the bits, and the same
// everywhere.
class Executor {
 public:
  struct Options {
    std::vector<Range> tensor_ranges;  // In the array. Weights follow the order of their layers.
    int64_t max_batch = 1;
    bool training = true;
    bool is_plain = false;  // Nothing is fused or made again. Tests hold the others against this.
    // See nn/precision.h. A pass may then round the array's matrices and filters where they lie.
    bool is_bfloat16 = false;
  };

  struct Batch {
    int64_t size = 0;
    std::vector<DevicePtr> inputs;  // For each of the graph's: [size, ...].
    DevicePtr keys;                 // See SampleNoise.
  };

  // A row-sparse table is not in the array. Before a pass the caller puts the rows that the batch
  // looks up into `rows`, one for each id. Training leaves their gradients in `gradients`.
  struct Lookup {
    int tensor = 0;
    int input = 0;  // The graph's input that holds the ids.
    int64_t values_per_sample = 0;
    DevicePtr rows;
    DevicePtr gradients;  // Null for a frozen table.
  };

  // Lets a worker overlap its traffic with a pass. An error ends the pass.
  class Listener {
   public:
    virtual ~Listener() = default;
    // The next kernels read the array of tensors up to `end`.
    virtual absl::Status NeedTensors(int64_t /*end*/) { return absl::OkStatus(); }
    // The kernels queued so far complete the array of sums from `begin` on.
    virtual absl::Status SumsComplete(int64_t /*begin*/) { return absl::OkStatus(); }
  };

  // `device` must outlive it.
  static absl::StatusOr<std::unique_ptr<Executor>> Make(const Graph& graph, Device& device,
                                                        Options options);

  const std::vector<Lookup>& lookups() const { return lookups_; }

  // Writes the sums of all tensors.
  absl::Status Train(const Batch& batch, DevicePtr tensors, DevicePtr sums, Listener& listener);
  // Writes the sums of the metrics. `outputs` may ask for the graph's outputs too, each [size,
  // ...].
  absl::Status Evaluate(const Batch& batch, DevicePtr tensors, DevicePtr sums, Listener& listener,
                        const std::vector<DevicePtr>& outputs = {});

 private:
  // What becomes of a node's sums.
  struct SumPlan {
    bool adds = false;                   // A later node has written the same tensors'.
    int64_t completes_from = INT64_MAX;  // Where the part of the array begins that is then done.
  };

  Executor(const Graph& graph, Device& device, Options options);

  absl::StatusOr<DevicePtr> Allocate(int64_t values);
  absl::Status AllocateAll();
  absl::Status PlanSums();
  void PlanRounding();
  absl::Status Run(const Batch& batch, bool training, DevicePtr tensors, DevicePtr sums,
                   Listener& listener, const std::vector<DevicePtr>& outputs);
  absl::Status Forward(const Batch& batch, Range piece, bool training, DevicePtr tensors,
                       Listener& listener);
  absl::Status Backward(bool training, DevicePtr sums, bool accumulate, Listener* listener);
  // Points a node's pass to where its values are now.
  Pass& PlaceValues(size_t node);
  void PlaceSums(const Node& node, DevicePtr sums, Pass& pass) const;
  // With the type of `value`, which it holds or whose gradient it holds.
  DevicePtr BufferAt(int buffer, int value) const {
    if (buffer == MemoryPlan::kNone) return {};
    return (buffers_ + plan_.buffers[buffer].begin * piece_samples_)
        .Holding(graph_.values[value].is_bfloat16);
  }

  const Graph graph_;
  Device& device_;
  const Options options_;
  const MemoryPlan plan_;
  const int64_t piece_samples_;
  std::vector<DeviceBuffer> allocations_;
  DevicePtr buffers_;
  std::vector<DevicePtr> values_;
  std::vector<Lookup> lookups_;
  std::vector<int> node_lookups_;   // For each node, or -1.
  std::vector<Pass> passes_;        // One for each node.
  std::vector<SumPlan> sum_plans_;  // Likewise.
  std::vector<std::vector<Range>>
      roundings_;            // Likewise: the weights that it is the first to read as floats.
  DevicePtr piece_sums_;     // Of the pieces after the first, or a cell's steps, to be added.
  DevicePtr unwanted_sums_;  // Of frozen tensors.
};

}  // namespace lockstep
