#include "worker/trainer.h"

#include <algorithm>

#include "kvstore/plan.h"

namespace lockstep {
namespace {

// This worker's slices that have samples, step by step.
class SliceRequests {
 public:
  SliceRequests(const proto::Plan& plan, const Source& source, uint64_t seed, int rank)
      : plan_(plan), source_(source), seed_(seed), rank_(rank) {}

  std::optional<Loader::Request> operator()() {
    while (true) {
      for (; next_slice_ < std::ssize(slices_); ++next_slice_) {
        if (plan_.slice_workers(next_slice_) == rank_ && !slices_[next_slice_].positions.empty())
          return RequestFor(slices_[next_slice_++]);
      }
      if (next_step_ == plan_.budget()) return std::nullopt;
      slices_ = SlicesOfStep(plan_, next_step_++);
      next_slice_ = 0;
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
  const int rank_;
  int64_t next_step_ = 0;
  std::vector<Slice> slices_;
  int next_slice_ = 0;
};

}  // namespace

absl::Status Trainer::Run(const proto::Plan& plan) {
  if (std::ranges::count(plan.slice_workers(), parts_.rank) == 0) return absl::OkStatus();
  RETURN_IF_ERROR(Prepare(plan));
  if (plan.validation()) return Validate(plan);
  for (int64_t index = 0; index < plan.budget(); ++index) RETURN_IF_ERROR(TrainStep(plan, index));
  return exchange_->AwaitPull();
}

// The first plan sizes the engine. Only validation shards can need a larger one later.
absl::Status Trainer::Prepare(const proto::Plan& plan) {
  const Source& source = plan.validation() ? parts_.problem.val : parts_.problem.train;
  const int shard = plan.shard_samples_size() == 1 ? 0 : parts_.rank;
  if (shard >= plan.shard_samples_size() || plan.shard_samples(shard) != source.size() ||
      plan.slice_workers_size() != parts_.job.slices()) {
    return Failure("the plan does not fit this worker's data");
  }
  if (LargestSlice(plan) > max_batch_) {
    max_batch_ = LargestSlice(plan);
    if (exchange_) RETURN_IF_ERROR(parts_.device.Synchronize(parts_.device.Record(Stream::kCopy)));
    exchange_.reset();
    engine_.reset();
    ASSIGN_OR_RETURN(engine_,
                     Engine::Make(*parts_.problem.graph, parts_.layout, parts_.device, max_batch_,
                                  /*training=*/true, parts_.job.data_nthreads()));
    exchange_.emplace(parts_.layout, parts_.client, parts_.device, engine_->tensors.ptr,
                      parts_.control, parts_.meter);
  }
  engine_->feeder->Start(SliceRequests(plan, source, parts_.job.seed(), parts_.rank));
  return absl::OkStatus();
}

absl::StatusOr<Executor::Batch> Trainer::NextBatch() {
  parts_.meter.SetActivity(proto::Heartbeat::DATA);
  ASSIGN_OR_RETURN(Executor::Batch batch, engine_->feeder->Next([&] {
    parts_.client.Pump();  // The last step's pushes may still be waiting for credit.
    return parts_.control.Check();
  }));
  parts_.meter.SetActivity(proto::Heartbeat::COMPUTE);
  parts_.meter.AddSamples(batch.size);
  return batch;
}

absl::Status Trainer::TrainStep(const proto::Plan& plan, int64_t index) {
  const std::vector<SliceOwner> owners = SliceOwners(plan, index, parts_.rank);
  const std::vector<TreeNode> nodes = NodesToPush(owners);
  if (nodes.empty()) return absl::OkStatus();
  parts_.meter.SetStep(plan.first_step() + index);
  RETURN_IF_ERROR(exchange_->UseVersion(plan.first_step() + index));
  for (const TreeNode node : nodes) RETURN_IF_ERROR(TrainNode(node, owners));
  return exchange_->FinishStep();
}

absl::Status Trainer::TrainNode(TreeNode node, const std::vector<SliceOwner>& owners) {
  std::vector<int> slices;
  for (int slice = node.first; slice < std::min<int64_t>(node.end(), std::ssize(owners)); ++slice) {
    if (owners[slice] == SliceOwner::kMine) slices.push_back(slice);
  }
  const std::vector<int> adds = AddsAfterEach(slices);
  std::vector<DevicePtr> stack;
  for (size_t i = 0; i < slices.size(); ++i) {
    if (stack.size() > partial_sums_.size()) {  // At most once for each level of the tree.
      ASSIGN_OR_RETURN(partial_sums_.emplace_back(),
                       parts_.device.Allocate(parts_.layout.total_values()));
    }
    stack.push_back(stack.empty() ? engine_->sums.ptr : partial_sums_[stack.size() - 1].ptr);
    ASSIGN_OR_RETURN(const Executor::Batch batch, NextBatch());
    exchange_->StartLeaf({node, stack, adds[i], /*completes_node=*/i + 1 == slices.size()});
    RETURN_IF_ERROR(
        engine_->executor->Train(batch, engine_->tensors.ptr, stack.back(), *exchange_));
    stack.resize(stack.size() - adds[i]);
  }
  return absl::OkStatus();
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
      ASSIGN_OR_RETURN(const Executor::Batch batch, NextBatch());
      RETURN_IF_ERROR(engine_->AddMetrics(batch, *exchange_, totals[slice]));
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
