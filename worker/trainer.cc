#include "worker/trainer.h"

#include <algorithm>

namespace lockstep {
namespace {

// Data that is not sharded is the same beside every shard. Null if the shard is not open.
const Source* SourceOf(const proto::Plan& plan, const std::map<int, Problem>& shards, int shard) {
  const auto open = plan.shard_samples_size() == 1 ? shards.begin() : shards.find(shard);
  return open == shards.end() ? nullptr
         : plan.validation()  ? &open->second.val
                              : &open->second.train;
}

// What one lane's loader reads ahead: the samples of the tasks that have its `slices`.
struct SampleRequests {
  std::optional<Loader::Request> operator()() {
    while (!tasks.step().empty() && !std::ranges::binary_search(slices, tasks.step()[0].number))
      tasks.Pop();
    if (tasks.step().empty()) return std::nullopt;
    const Slice slice = tasks.step()[0].slice;
    tasks.Pop();
    const Random random = plan.validation()
                              ? EvaluationRandom(seed, slice.shard)
                              : Random(seed).For("training").For(plan.epoch()).For(slice.shard);
    const Source& source = *SourceOf(plan, shards, slice.shard);
    return Loader::Request{source.dataset.get(), source.columns, SamplesOf(plan, slice), random};
  }

  proto::Plan plan;
  const std::map<int, Problem>& shards;
  uint64_t seed;
  TaskQueue tasks;
  std::vector<int> slices;
};

}  // namespace

absl::Status Trainer::Run() {
  absl::Status status = RunTasks();
  // If the plan was cut short, the devices may still be copying from and to the client's memory.
  for (Lane& lane : lanes_) {
    for (const Stream stream : {Stream::kCompute, Stream::kCopy})
      RETURN_IF_ERROR(lane.device->Synchronize(lane.device->Record(stream)));
  }
  return status;
}

absl::Status Trainer::RunTasks() {
  std::vector<int> mine;
  for (int slice = 0; slice < plan().slice_workers_size(); ++slice) {
    if (plan().slice_workers(slice) == parts_.connections.welcome().rank()) mine.push_back(slice);
  }
  if (mine.empty()) return absl::OkStatus();
  RETURN_IF_ERROR(StartLanes(mine));
  while (true) {
    ASSIGN_OR_RETURN(const std::optional<Task> task, parts_.client.NextTask());
    if (!task) return absl::OkStatus();
    exchange_->UseVersion(task->version);
    ASSIGN_OR_RETURN(const Executor::Batch batch, NextBatch(*task));
    std::vector<double> sums;
    RETURN_IF_ERROR(plan().validation()
                        ? slice_lanes_[task->number]->engine.AddMetrics(batch, *exchange_, sums)
                        : Train(*task, batch));
    proto::ValidationReport result;
    result.set_samples(batch.size);
    result.mutable_sums()->Assign(sums.begin(), sums.end());
    parts_.client.EndTask(result);
  }
}

absl::Status Trainer::StartLanes(const std::vector<int>& slices) {
  parts_.connections.meter().SetActivity(proto::Heartbeat::STARTING);
  RETURN_IF_ERROR(CheckData(slices));
  const int64_t count = std::min(std::ssize(parts_.devices), std::ssize(slices));
  if (LargestSlice(plan()) > max_batch_ || count > std::ssize(lanes_)) {
    lanes_.clear();
    frozen_blocks_uploaded_ = 0;
    max_batch_ = std::max(max_batch_, LargestSlice(plan()));
    for (const std::unique_ptr<Device>& device : std::span(parts_.devices).first(count)) {
      ASSIGN_OR_RETURN(
          Engine engine,
          Engine::Make(parts_.graph, parts_.layout, *device,
                       {.max_batch = max_batch_,
                        .is_bfloat16 = parts_.connections.welcome().job().dtype() == "bfloat16",
                        .data_threads = parts_.data_threads}));
      lanes_.push_back({device.get(), std::move(engine)});
    }
  }
  RETURN_IF_ERROR(UploadFrozen());
  counted_ = 0;
  exchange_.emplace(parts_.layout, parts_.client.tensors(), lanes_, parts_.connections);
  leaves_.clear();
  slice_lanes_.assign(plan().slice_workers_size(), nullptr);
  for (int64_t i = 0; i < std::ssize(lanes_); ++i) {
    const Range part = EvenPart(std::ssize(slices), std::ssize(lanes_), i);
    const std::vector<int> own(slices.begin() + part.begin, slices.begin() + part.end);
    for (const int slice : own) slice_lanes_[slice] = &lanes_[i];
    RETURN_IF_ERROR(lanes_[i].engine.feeder->Start(
        SampleRequests{plan(), parts_.shards, parts_.client.job().seed(),
                       own.empty() ? TaskQueue() : parts_.client.tasks(), own},
        [&] { return parts_.connections.Check(); }));
  }
  if (plan().validation()) return absl::OkStatus();
  // A full step and the short last one need all the buffers there are, unless a shard is so small
  // that some of its slices come and go. So memory that is lacking shows now.
  proto::Plan from = plan();
  for (const int64_t step : {from.first_step(), EndStep(from) - 1}) {
    from.set_start_step(step);
    RETURN_IF_ERROR(LeavesOf({from, parts_.connections.welcome().rank()}).status());
  }
  return absl::OkStatus();
}

absl::Status Trainer::UploadFrozen() {
  const Range blocks = parts_.layout.frozen_blocks();
  for (; frozen_blocks_uploaded_ < blocks.size(); ++frozen_blocks_uploaded_) {
    const int block = static_cast<int>(blocks.begin) + frozen_blocks_uploaded_;
    ASSIGN_OR_RETURN(const Bytes values, parts_.client.tensors().PullFrozen(block));
    for (Lane& lane : lanes_) {
      lane.device->Upload(values.floats(),
                          lane.engine.tensors.ptr + parts_.layout.BlockRange(block).begin);
      RETURN_IF_ERROR(lane.device->Synchronize(lane.device->Record(Stream::kCopy)));
    }
  }
  return absl::OkStatus();
}

absl::Status Trainer::CheckData(const std::vector<int>& slices) const {
  const std::vector<Slice> all = SlicesOfStep(plan(), 0);
  for (const int slice : slices) {
    const Source* source = SourceOf(plan(), parts_.shards, all[slice].shard);
    if (plan().shard_samples(all[slice].shard) != (source == nullptr ? 0 : source->size()))
      return Failure("the plan does not fit this worker's data");
  }
  return absl::OkStatus();
}

absl::StatusOr<Executor::Batch> Trainer::NextBatch(const Task& task) {
  Engine& engine = slice_lanes_[task.number]->engine;
  TensorClient& tensors = parts_.client.tensors();
  parts_.connections.meter().SetActivity(proto::Heartbeat::DATA);
  ASSIGN_OR_RETURN(Executor::Batch batch, engine.feeder->Next([&] {
    tensors.Pump();  // The last step's pushes may still be waiting for credit.
    return parts_.connections.Check();
  }));
  parts_.connections.meter().SetActivity(proto::Heartbeat::COMPUTE);
  RETURN_IF_ERROR(
      engine.LookUpRows([&](int table, std::span<const int64_t> ids, std::span<float> rows) {
        return tensors.PullRows(table, ids, task.version, rows);
      }));
  return batch;
}

absl::StatusOr<std::deque<Leaf>> Trainer::LeavesOf(const TaskQueue& tasks) {
  ASSIGN_OR_RETURN(std::deque<Leaf> leaves,
                   PlaceOnLanes(tasks.step(), slice_lanes_, parts_.layout.total_values()));
  for (const Leaf& leaf : leaves) {
    if (leaf.pushes && pinned_.insert(leaf.pushes->first).second)
      leaf.result.lane->device->Pin(parts_.client.tensors().Buffer(leaf.pushes->first));
  }
  return leaves;
}

absl::Status Trainer::Train(const Task& task, const Executor::Batch& batch) {
  if (leaves_.empty()) {
    ASSIGN_OR_RETURN(leaves_, LeavesOf(parts_.client.tasks()));
  }
  const PartialSum sums = leaves_.front().sums;
  Engine& engine = sums.lane->engine;
  proto::Exchange::Push of_slice;
  proto::Exchange::Push of_node;
  if (const std::optional<double> counted = engine.feeder->counted()) {
    of_slice.set_counted(std::llround(*counted * kCountedPerSample));
    of_node.set_counted(counted_ += of_slice.counted());
    if (leaves_.front().pushes) counted_ = 0;
  }
  exchange_->StartLeaf(std::move(leaves_.front()), of_node);
  leaves_.pop_front();
  RETURN_IF_ERROR(engine.executor->Train(batch, engine.tensors.ptr, sums.values, *exchange_));
  RETURN_IF_ERROR(
      engine.TakeRowGradients([&](int table, std::span<const int64_t> ids, std::span<float> rows) {
        parts_.client.tensors().PushRows(table, ids, rows);
        return absl::OkStatus();
      }));
  if (!parts_.layout.tables().empty())
    parts_.client.tensors().Push(kRowsChunk, {task.number, 0}, of_slice);
  return task.ends_step ? exchange_->FinishStep() : absl::OkStatus();
}

}  // namespace lockstep
