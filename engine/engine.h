#pragma once

#include <memory>
#include <vector>

#include "engine/feeder.h"
#include "engine/problem.h"
#include "protocol/layout.h"

namespace lockstep {

// A graph on a device, with what running it takes: its tensors, their sums, and a feeder.
struct Engine {
  struct Options {
    int64_t max_batch = 1;
    bool training = true;
    bool is_bfloat16 = false;
    int data_threads = 1;
  };

  // `graph` and `device` must outlive it.
  static absl::StatusOr<Engine> Make(const Graph& graph, const Layout& layout, Device& device,
                                     const Options& given);

  // Evaluates `batch`, waits for it, and adds each metric's sum over its samples to `totals`.
  absl::Status AddMetrics(const Executor::Batch& batch, Executor::Listener& listener,
                          std::vector<double>& totals, const std::vector<DevicePtr>& outputs = {});

  // Fills `rows` with those of a table that `ids` name, or takes their gradients from there.
  using RowHandler = absl::FunctionRef<absl::Status(int table, std::span<const int64_t> ids,
                                                    std::span<float> rows)>;

  // For the feeder's last batch: the first before a pass, and the second after one that trains.
  absl::Status LookUpRows(RowHandler fill);
  absl::Status TakeRowGradients(RowHandler take);

  Device* device = nullptr;
  std::vector<Range> metric_ranges;
  DeviceBuffer tensors;
  DeviceBuffer sums;
  HostBuffer metrics;
  std::vector<int64_t> table_widths;  // For each of the executor's lookups.
  std::unique_ptr<Executor> executor;
  std::unique_ptr<Feeder> feeder;
};

// What evaluation draws from. It is the same in each epoch, so that results can be compared.
inline Random EvaluationRandom(uint64_t seed, int shard) {
  return Random(seed).For("evaluation").For(shard);
}

}  // namespace lockstep
