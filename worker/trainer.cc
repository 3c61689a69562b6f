#include "worker/trainer.h"

#include <algorithm>

#include "kvstore/plan.h"

namespace lockstep {
namespace {

// One lane's slices that have samples, step by step.
class SliceRequests {
 public:
  SliceRequests(const proto::Plan& plan, const Source& source, uint64_t seed,
                std::vector<int> slices)
      : plan_(plan),
        source_(source),
        seed_(seed),
        own_(std::move(slices)),
        next_own_(own_.size()) {}

  std::optional<Loader::Request> operator()() {
    while (true) {
      while (next_own_ < own_.size()) {
        if (const Slice& slice = step_[own_[next_own_++]]; !slice.positions.empty())
          return RequestFor(slice);
      }
      if (next_step_ == plan_.budget()) return std::nullopt;
      step_ = SlicesOfStep(plan_, next_step_++);
      next_own_ = 0;
    }
  }

 private:
  Loader::Request RequestFor(const Slice& slice) const {
    const Random random = plan_.validation()
                              ? EvaluationRandom(seed_, slice.shard)
                              : Random(seed_).For("training").For(plan_.epoch()).For(slice.shard);
    return {source_.dataset.get(), source_.columns, SamplesOf(plan_, slice), random};
  }

  const proto::Plan plan_;
  const Source& source_;
  const uint64_t seed_;
  const std::vector<int> own_;
  size_t next_own_;
  int64_t next_step_ = 0;
  std::vector<Slice> step_;
};

}  // namespace

absl::Status Trainer::Run(const proto::Plan& plan) {
  std::vector<int> mine;
  for (int slice = 0; slice < plan.slice_workers_size(); ++slice) {
    if (plan.slice_workers(slice) == parts_.rank) mine.push_back(slice);
  }
  if (mine.empty()) return absl::OkStatus();
  const Source& source = plan.validation() ? parts_.problem.val : parts_.problem.train;
  const int shard = plan.shard_samples_size() == 1 ? 0 : parts_.rank;
  if (shard >= plan.shard_samples_size() || plan.shard_samples(shard) != source.size() ||
      plan.slice_workers_size() != parts_.job.slices()) {
    return Failure("the plan does not fit this worker's data");
  }
  // The first plan sizes the lanes. Only validation shards can need larger ones later.
  if (LargestSlice(plan) > max_batch_) RETURN_IF_ERROR(MakeLanes(plan));
  slice_lanes_.assign(plan.slice_workers_size(), nullptr);
  for (int64_t i = 0; i < std::ssize(lanes_); ++i) {
    const Range part = EvenPart(std::ssize(mine), std::ssize(lanes_), i);
    const std::vector<int> slices(mine.begin() + part.begin, mine.begin() + part.end);
    for (const int slice : slices) slice_lanes_[slice] = &lanes_[i];
    lanes_[i].engine.feeder->Start(SliceRequests(plan, source, parts_.job.seed(), slices));
  }
  return plan.validation() ? Validate(plan) : Train(plan);
}

absl::Status Trainer::MakeLanes(const proto::Plan& plan) {
  for (Lane& lane : lanes_)
    RETURN_IF_ERROR(lane.device->Synchronize(lane.device->Record(Stream::kCopy)));
  exchange_.reset();
  lanes_.clear();
  max_batch_ = LargestSlice(plan);
  const int64_t count =
      std::min(std::ssize(parts_.devices), std::ranges::count(plan.slice_workers(), parts_.rank));
  for (const std::unique_ptr<Device>& device : std::span(parts_.devices).first(count)) {
    ASSIGN_OR_RETURN(Engine engine,
                     Engine::Make(*parts_.problem.graph, parts_.layout, *device, max_batch_,
                                  /*training=*/true, parts_.job.data_nthreads()));
    lanes_.push_back({device.get(), std::move(engine)});
  }
  exchange_.emplace(parts_.layout, parts_.client, lanes_, parts_.control, parts_.meter);
  return absl::OkStatus();
}

absl::StatusOr<Executor::Batch> Trainer::NextBatch(Lane& lane) {
  parts_.meter.SetActivity(proto::Heartbeat::DATA);
  ASSIGN_OR_RETURN(Executor::Batch batch, lane.engine.feeder->Next([&] {
    parts_.client.Pump();  // The last step's pushes may still be waiting for credit.
    return parts_.control.Check();
  }));
  parts_.meter.SetActivity(proto::Heartbeat::COMPUTE);
  parts_.meter.AddSamples(batch.size);
  return batch;
}

absl::StatusOr<std::vector<Leaf>> Trainer::LeavesOf(const proto::Plan& plan, int64_t index) {
  ASSIGN_OR_RETURN(std::vector<Leaf> leaves,
                   PlanLeaves(SliceOwners(plan, index, parts_.rank), slice_lanes_,
                              parts_.layout.total_values()));
  for (const Leaf& leaf : leaves) {
    if (leaf.pushes && pinned_.insert(leaf.pushes->first).second)
      leaf.result.lane->device->Pin(parts_.client.GradientOf(*leaf.pushes));
  }
  return leaves;
}

absl::Status Trainer::Train(const proto::Plan& plan) {
  // A full step and the short last one need all the buffers there are, unless a shard is so small
  // that some of its slices come and go.
  for (const int64_t index : {int64_t{0}, plan.budget() - 1})
    RETURN_IF_ERROR(LeavesOf(plan, index).status());
  for (int64_t index = 0; index < plan.budget(); ++index) {
    ASSIGN_OR_RETURN(const std::vector<Leaf> leaves, LeavesOf(plan, index));
    if (leaves.empty()) continue;
    parts_.meter.SetStep(plan.first_step() + index);
    RETURN_IF_ERROR(exchange_->UseVersion(plan.first_step() + index));
    for (const Leaf& leaf : leaves) {
      Engine& engine = leaf.sums.lane->engine;
      ASSIGN_OR_RETURN(const Executor::Batch batch, NextBatch(*leaf.sums.lane));
      exchange_->StartLeaf(leaf);
      RETURN_IF_ERROR(
          engine.executor->Train(batch, engine.tensors.ptr, leaf.sums.values, *exchange_));
    }
    RETURN_IF_ERROR(exchange_->FinishStep());
  }
  return exchange_->AwaitPull();
}

absl::Status Trainer::Validate(const proto::Plan& plan) {
  std::vector<std::vector<double>> totals(plan.slice_workers_size(),
                                          std::vector<double>(parts_.layout.num_metrics()));
  std::vector<int64_t> samples(totals.size());
  for (int64_t index = 0; index < plan.budget(); ++index) {
    const std::vector<SliceOwner> owners = SliceOwners(plan, index, parts_.rank);
    for (size_t slice = 0; slice < owners.size(); ++slice) {
      if (owners[slice] != SliceOwner::kMine) continue;
      RETURN_IF_ERROR(exchange_->UseVersion(plan.first_step()));
      ASSIGN_OR_RETURN(const Executor::Batch batch, NextBatch(*slice_lanes_[slice]));
      RETURN_IF_ERROR(slice_lanes_[slice]->engine.AddMetrics(batch, *exchange_, totals[slice]));
      samples[slice] += batch.size;
    }
  }
  for (int slice = 0; slice < plan.slice_workers_size(); ++slice) {
    if (plan.slice_workers(slice) != parts_.rank) continue;
    proto::Control message;
    proto::ValidationReport& report = *message.mutable_validation_report();
    report.set_epoch(plan.epoch());
    report.set_slice(slice);
    report.set_samples(samples[slice]);
    report.mutable_sums()->Assign(totals[slice].begin(), totals[slice].end());
    parts_.control.Send(std::move(message));
  }
  return absl::OkStatus();
}

}  // namespace lockstep
