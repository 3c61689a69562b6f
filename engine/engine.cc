#include "engine/engine.h"

namespace lockstep {

absl::StatusOr<Engine> Engine::Make(const Graph& graph, const Layout& layout, Device& device,
                                    const Options& given) {
  Engine engine = {.device = &device};
  Executor::Options options = {
      .max_batch = given.max_batch, .training = given.training, .is_bfloat16 = given.is_bfloat16};
  for (int i = 0; i < layout.tensors().size(); ++i)
    options.tensor_ranges.push_back(layout.TensorRange(i));
  engine.metric_ranges.assign(options.tensor_ranges.begin(),
                              options.tensor_ranges.begin() + layout.num_metrics());
  const int64_t metric_values = layout.num_metrics() * Layout::kAlignValues;
  ASSIGN_OR_RETURN(engine.tensors, device.Allocate(layout.total_values() + layout.frozen_values()));
  ASSIGN_OR_RETURN(engine.sums,
                   device.Allocate(given.training ? layout.total_values() : metric_values));
  ASSIGN_OR_RETURN(engine.metrics, device.AllocateHost(metric_values));
  ASSIGN_OR_RETURN(engine.executor, Executor::Make(graph, device, std::move(options)));
  ASSIGN_OR_RETURN(engine.feeder, Feeder::Make(graph, device, given.max_batch, given.data_threads));
  for (const Executor::Lookup& lookup : engine.executor->lookups())
    engine.table_widths.push_back(graph.tensors[lookup.tensor].shape(1));
  return engine;
}

absl::Status Engine::LookUpRows(RowHandler fill) {
  for (size_t i = 0; i < table_widths.size(); ++i) {
    const Executor::Lookup& lookup = executor->lookups()[i];
    const std::vector<int64_t>& ids = feeder->IdsOf(lookup.input);
    std::vector<float> rows(ids.size() * table_widths[i]);
    RETURN_IF_ERROR(fill(lookup.tensor, ids, rows));
    device->Await(Stream::kCopy, device->Record(Stream::kCompute));
    device->Upload(rows, lookup.rows);
    RETURN_IF_ERROR(device->Synchronize(device->Record(Stream::kCopy)));
  }
  return absl::OkStatus();
}

absl::Status Engine::TakeRowGradients(RowHandler take) {
  for (size_t i = 0; i < table_widths.size(); ++i) {
    const Executor::Lookup& lookup = executor->lookups()[i];
    if (!lookup.gradients) continue;
    const std::vector<int64_t>& ids = feeder->IdsOf(lookup.input);
    std::vector<float> rows(ids.size() * table_widths[i]);
    device->Await(Stream::kCopy, device->Record(Stream::kCompute));
    device->Download(lookup.gradients, rows);
    RETURN_IF_ERROR(device->Synchronize(device->Record(Stream::kCopy)));
    RETURN_IF_ERROR(take(lookup.tensor, ids, rows));
  }
  return absl::OkStatus();
}

absl::Status Engine::AddMetrics(const Executor::Batch& batch, Executor::Listener& listener,
                                std::vector<double>& totals,
                                const std::vector<DevicePtr>& outputs) {
  RETURN_IF_ERROR(executor->Evaluate(batch, tensors.ptr, sums.ptr, listener, outputs));
  device->Await(Stream::kCopy, device->Record(Stream::kCompute));
  device->Download(sums.ptr, metrics.values);
  RETURN_IF_ERROR(device->Synchronize(device->Record(Stream::kCopy)));
  totals.resize(metric_ranges.size());
  for (size_t i = 0; i < totals.size(); ++i) totals[i] += metrics.values[metric_ranges[i].begin];
  return absl::OkStatus();
}

}  // namespace lockstep
