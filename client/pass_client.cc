#include "client/pass_client.h"

#include <algorithm>
#include <cstring>

#include "base/random.h"
#include "base/text.h"
#include "job/job.h"

namespace lockstep {

using proto::Control;
using proto::PassRequest;
using proto::TensorSpec;

absl::StatusOr<std::unique_ptr<PassClient>> PassClient::Join(proto::Ready ready,
                                                             std::vector<float*> homes,
                                                             InterruptCheck is_interrupted) {
  auto self = std::make_unique<PassClient>();
  ASSIGN_OR_RETURN(self->layout_, Layout::Make(ready.tensors()));
  self->homes_ = std::move(homes);
  ASSIGN_OR_RETURN(self->membership_, Membership::Join(std::move(is_interrupted)));
  if (self->welcome().wants_weights()) self->SendStartingValues();
  Control message;
  ready.set_kind(proto::Ready::PROGRAM);
  *message.mutable_ready() = std::move(ready);
  self->membership_->control().Send(std::move(message));
  RETURN_IF_ERROR(self->CatchUp());
  return self;
}

void PassClient::SendStartingValues() {
  for (int tensor = layout_.num_metrics(); tensor < layout_.tables().begin; ++tensor) {
    const int64_t size = layout_.TensorRange(tensor).size();
    for (int64_t first = 0; first < size; first += Layout::kMaxChunkValues) {
      Control message;
      message.mutable_starting_values()->set_tensor(tensor);
      message.mutable_starting_values()->set_first(first);
      membership_->control().Send(
          std::move(message),
          Bytes::Own(
              std::vector(homes_[tensor] + first,
                          homes_[tensor] + std::min(size, first + Layout::kMaxChunkValues))));
    }
  }
}

absl::Status PassClient::Follow(const Control& instruction) {
  plan_.Clear();
  sums_.reset();
  if (instruction.has_setup()) {
    position_.Clear();
    is_connected_ = is_version_exact_ = false;
    job_ = instruction.setup().job();
    if (!client_) {
      ASSIGN_OR_RETURN(client_, Client::Make(membership_->worker(), layout_, job_,
                                             std::max(job_.slices(), welcome().num_workers())));
    }
    RETURN_IF_ERROR(client_->Connect(instruction.setup()));
    is_connected_ = true;
  } else if (instruction.has_position() && is_connected_) {
    position_ = instruction.position();
    validations_.clear();
    proto::Plan reading;
    reading.set_generation(position_.generation());
    reading.set_start_step(position_.step());
    client_->Follow(reading);
  } else if (instruction.has_plan() && position_.has_generation()) {
    RETURN_IF_ERROR(CheckPlan(instruction.plan()));
    plan_ = instruction.plan();
    next_index_ = plan_.start_step() - plan_.first_step();
    version_ = -1;
    client_->Follow(plan_);
  }
  return absl::OkStatus();
}

absl::Status PassClient::Persist(absl::FunctionRef<absl::StatusOr<bool>()> attempt) {
  while (true) {
    const absl::StatusOr<bool> is_done = [&]() -> absl::StatusOr<bool> {
      while (!membership_->control().Check().ok() || !position_.has_generation()) {
        membership_->meter().SetActivity(proto::Heartbeat::IDLE);
        ASSIGN_OR_RETURN(const Control instruction, membership_->NextInstruction());
        RETURN_IF_ERROR(Follow(instruction));
      }
      ASSIGN_OR_RETURN(const bool succeeded, attempt());
      membership_->meter().SetActivity(succeeded ? proto::Heartbeat::COMPUTE
                                                 : proto::Heartbeat::IDLE);
      if (!succeeded) RETURN_IF_ERROR(client_->Idle(absl::Milliseconds(100)));
      return succeeded;
    }();
    if (is_done.ok() ? *is_done : !absl::IsAborted(is_done.status())) return is_done.status();
  }
}

absl::Status PassClient::LoadWeights(int64_t version) {
  version_ = -1;
  RETURN_IF_ERROR(client_->Pull(version));
  for (int chunk = 0; chunk < layout_.num_chunks(); ++chunk) {
    ASSIGN_OR_RETURN(const std::span<const float> values, client_->AwaitChunk(chunk));
    const int64_t before_weights = layout_.ValuesBeforeWeights(chunk);
    if (chunk == 0) statistics_.clear();
    statistics_.insert(statistics_.end(), values.begin(), values.begin() + before_weights);
    for (const Layout::Part& part : layout_.PartsOf(chunk)) {
      if (part.tensor >= layout_.num_metrics())
        std::copy_n(&values[part.in_chunk], part.size, homes_[part.tensor] + part.in_tensor);
    }
  }
  // A server's tables must not fall two steps behind its chunks, even if no slice looks at them.
  if (!layout_.tables().empty())
    RETURN_IF_ERROR(client_->PullRows(static_cast<int>(layout_.tables().begin), {}, version, {}));
  version_ = version;
  is_version_exact_ = !plan_.has_generation();
  ++loads_;
  return absl::OkStatus();
}

// While a pass is under way elsewhere, the weights move and there is nothing to catch up with.
absl::Status PassClient::CatchUp() {
  return Persist([&]() -> absl::StatusOr<bool> {
    if (position_.has_step() && !plan_.has_generation() &&
        !(is_version_exact_ && version_ == position_.step()))
      RETURN_IF_ERROR(LoadWeights(position_.step()));
    return true;
  });
}

absl::Status PassClient::RunEmptyPass(PassRequest::Kind kind) {
  PassRequest request;
  request.set_kind(kind);
  BeginPass(request);
  return Next().status();
}

absl::StatusOr<int> PassClient::NextEpoch(int limit) {
  request_.set_num_epochs(limit);
  if (is_in_epochs_) {
    RETURN_IF_ERROR(RunEmptyPass(PassRequest::END_EPOCH));
  } else {
    first_passes_[epoch_] = pass_;
  }
  RETURN_IF_ERROR(CatchUp());
  // The job has gone back to before the loop, and the script cannot.
  while (position_.epoch() < limit && position_.pass() < first_passes_[position_.epoch()]) {
    epoch_ = position_.epoch();
    pass_ = position_.pass();
    RETURN_IF_ERROR(RunEmptyPass(PassRequest::LEAVE));
  }
  is_in_epochs_ = position_.epoch() < limit;
  epoch_ = std::min(position_.epoch(), limit);
  pass_ = first_passes_[epoch_];
  return is_in_epochs_ ? epoch_ : -1;
}

absl::Status PassClient::LeavePass() {
  // A slice whose backward pass has run still counts, and its step should end before the pass does.
  if (is_training() && has_loss_) {
    EndSlice();
    if (const absl::Status status =
            next_leaf_ == sums_->num_slices() ? client_->AwaitPull() : absl::OkStatus();
        !absl::IsAborted(status))
      RETURN_IF_ERROR(status);
  }
  work_.reset();
  recorded_.clear();
  return RunEmptyPass(PassRequest::LEAVE);
}

absl::Status PassClient::LeaveEpochs() {
  if (!std::exchange(is_in_epochs_, false)) return absl::OkStatus();
  RETURN_IF_ERROR(RunEmptyPass(PassRequest::END_EPOCH));
  pass_ = first_passes_[++epoch_];
  return absl::OkStatus();
}

absl::Status PassClient::Leave() { return membership_->Leave(); }

void PassClient::BeginPass(PassRequest request) {
  if (request_.has_num_epochs()) request.set_num_epochs(request_.num_epochs());
  request_ = std::move(request);
}

absl::StatusOr<std::optional<PassClient::Work>> PassClient::Next() {
  if (work_) EndSlice();
  RETURN_IF_ERROR(Persist([&]() -> absl::StatusOr<bool> {
    if (position_.epoch() != epoch_ || position_.pass() != pass_) return true;
    if (request_.generation() != position_.generation()) {
      request_.set_generation(position_.generation());
      Control message;
      *message.mutable_request() = request_;
      membership_->control().Send(std::move(message));
    }
    if (!plan_.has_generation() || request_.kind() == PassRequest::LEAVE) return false;
    return plan_.validation() ? TakeValidationWork() : TakeWork();
  }));
  if (!work_) {
    ++pass_;
    RETURN_IF_ERROR(CatchUp());
    return std::nullopt;
  }
  samples_ = std::ssize(work_->samples);
  is_void_ = has_loss_ = false;
  membership_->meter().SetStep(work_->step);
  membership_->meter().SetActivity(proto::Heartbeat::DATA);
  return work_;
}

PassClient::Work PassClient::WorkAt(int64_t index, int slice) const {
  const Random random =
      Random(job_.seed()).For("slices").For(epoch_).For(pass_).For(index).For(slice);
  return {plan_.first_step() + (plan_.validation() ? 0 : index), index, slice, random.key(),
          plan_.streamed() ? std::vector<int64_t>()
                           : SamplesOf(plan_, SlicesOfStep(plan_, index)[slice])};
}

std::optional<PassClient::Work> PassClient::After(const Work& work) const {
  for (int64_t index = work.index; index < plan_.budget() && !plan_.streamed(); ++index) {
    const std::vector<SliceOwner> owners = SliceOwners(plan_, index, welcome().rank());
    const auto next = std::find(
        owners.begin() +
            (index == work.index ? std::min<int64_t>(work.slice + 1, std::ssize(owners)) : 0),
        owners.end(), SliceOwner::kMine);
    if (next != owners.end()) return WorkAt(index, static_cast<int>(next - owners.begin()));
  }
  return std::nullopt;
}

absl::StatusOr<bool> PassClient::TakeWork() {
  if (std::ranges::count(plan_.slice_workers(), welcome().rank()) == 0) return false;
  while (!sums_ || next_leaf_ == sums_->num_slices()) {
    if (next_index_ >= plan_.budget()) {
      RETURN_IF_ERROR(client_->AwaitPull());
      return false;
    }
    sums_.emplace(layout_, *client_, SliceOwners(plan_, next_index_++, welcome().rank()));
    next_leaf_ = 0;
  }
  if (next_leaf_ == 0) {
    RETURN_IF_ERROR(LoadWeights(plan_.first_step() + next_index_ - 1));
    client_->BeginPushes();
  } else {
    RestoreStatistics();
  }
  sums_->Start(next_leaf_);
  work_ = WorkAt(next_index_ - 1, sums_->SliceAt(next_leaf_++));
  return true;
}

// What a slice has added up survives a change of plan, since a stream cannot be read again.
absl::StatusOr<bool> PassClient::TakeValidationWork() {
  for (std::optional<Work> work = Work{.index = next_index_, .slice = -1};
       !plan_.streamed() && (work = After(*work));) {
    next_index_ = work->index;
    if (work->index < validations_[work->slice].next_index) continue;
    work_ = std::move(work);
    break;
  }
  for (int slice = 0; !work_ && slice < plan_.slice_workers_size(); ++slice) {
    if (plan_.slice_workers(slice) != welcome().rank()) continue;
    Validation& validation = validations_[slice];
    if (plan_.streamed() && validation.next_index >= 0) {
      work_ = WorkAt(validation.next_index, slice);
    } else if (validation.report.generation() != plan_.generation()) {
      validation.report.set_generation(plan_.generation());
      validation.report.set_slice(slice);
      Control message;
      *message.mutable_validation_report() = validation.report;
      membership_->control().Send(std::move(message));
    }
  }
  if (!work_) return false;
  if (version_ == plan_.first_step()) {
    RestoreStatistics();
  } else if (absl::Status status = LoadWeights(plan_.first_step()); !status.ok()) {
    work_.reset();
    return status;
  }
  return true;
}

void PassClient::RestoreStatistics() {
  for (int tensor = layout_.num_metrics();
       tensor < layout_.tables().begin && layout_.tensors()[tensor].kind() == TensorSpec::STATISTIC;
       ++tensor)
    std::copy_n(&statistics_[layout_.TensorRange(tensor).begin], layout_.TensorRange(tensor).size(),
                homes_[tensor]);
}

void PassClient::EndSlice() {
  const int slice = std::exchange(work_, std::nullopt)->slice;
  is_version_exact_ = false;  // The slice may have changed its buffers.
  membership_->meter().AddSamples(samples_);
  if (plan_.validation()) {
    Validation& validation = validations_[slice];
    if (!is_void_) {
      validation.next_index =
          plan_.streamed() ? (samples_ == 0 ? -1 : validation.next_index + 1) : next_index_ + 1;
      validation.report.set_samples(validation.report.samples() + samples_);
      for (const proto::Metric& metric : recorded_)
        AddMetric(metric, *validation.report.mutable_metrics());
    }
  } else if (!is_void_) {
    for (int tensor = layout_.num_metrics();
         tensor < layout_.tables().begin &&
         layout_.tensors()[tensor].kind() == TensorSpec::STATISTIC;
         ++tensor) {
      const std::span<const float> before =
          std::span(statistics_)
              .subspan(layout_.TensorRange(tensor).begin, layout_.TensorRange(tensor).size());
      if (std::memcmp(before.data(), homes_[tensor], before.size_bytes()) == 0) continue;
      std::vector<float> change(before.size());
      std::transform(homes_[tensor], homes_[tensor] + before.size(), before.begin(), change.begin(),
                     [](float now, float then) { return now == then ? 0 : now - then; });
      sums_->Write(tensor, change, static_cast<float>(samples_));
    }
    for (const proto::Metric& metric : recorded_) sums_->AddMetric(metric);
    sums_->EndSlice();
  }
  recorded_.clear();
}

void PassClient::SetSamples(int64_t samples) {
  samples_ = samples;
  if (is_training()) sums_->SetSamples(samples);
  membership_->meter().SetActivity(proto::Heartbeat::COMPUTE);
}

void PassClient::SetOptimizers(std::vector<proto::Optimizer> optimizers, std::vector<int> groups) {
  if (is_training()) sums_->SetOptimizers(std::move(optimizers), std::move(groups));
}

void PassClient::Record(const proto::Metric& metric) {
  if (work_) recorded_.push_back(metric);
}

absl::Status PassClient::WriteGradient(int tensor, const float* values) {
  if (!is_training() || is_void_ ||
      sums_->Write(tensor, {values, static_cast<size_t>(layout_.TensorRange(tensor).size())},
                   static_cast<float>(samples_)))
    return absl::OkStatus();
  return BadInput("the gradient of ", layout_.tensors()[tensor].name(),
                  " came twice for one batch; call backward once, and give torch.utils.checkpoint "
                  "use_reentrant=False");
}

void PassClient::EndBackward(float loss) {
  if (!is_training() || is_void_) return;
  has_loss_ = true;
  sums_->Write(0, {&loss, 1}, static_cast<float>(samples_));
  sums_->EndWeights();
}

absl::Status PassClient::PullRows(int table, std::span<const int64_t> ids, std::span<float> rows) {
  const TensorSpec& spec = layout_.tensors()[table];
  for (const int64_t id : ids) {
    if (id < 0 || id >= spec.shape(0))
      return BadInput("the table ", spec.name(), " has ", Count(spec.shape(0), "row"),
                      ", and none with the id ", id);
  }
  if (!work_) {
    return Persist([&]() -> absl::StatusOr<bool> {
      if (!position_.has_step())
        return Failure("the rows of ", spec.name(),
                       " cannot be read outside a loop while the other workers train");
      RETURN_IF_ERROR(client_->PullRows(table, ids, position_.step(), rows));
      return true;
    });
  }
  absl::Status status =
      is_void_ ? absl::AbortedError("") : client_->PullRows(table, ids, version_, rows);
  if (!absl::IsAborted(status)) return status;
  is_void_ = true;
  std::ranges::fill(rows, 0);
  return absl::OkStatus();
}

void PassClient::PushRows(int table, std::span<const int64_t> ids,
                          std::span<const float> gradients) {
  if (!is_training() || is_void_) return;
  std::vector<float> sums(gradients.size());
  std::ranges::transform(gradients, sums.begin(),
                         [&](float mean) { return mean * static_cast<float>(samples_); });
  client_->PushRows(table, ids, sums);
}

}  // namespace lockstep
