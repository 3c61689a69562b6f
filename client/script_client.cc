#include "client/script_client.h"

#include <algorithm>

#include "protocol/shared_values.h"

namespace lockstep {

using proto::Control;
using proto::Heartbeat;
using proto::Parcel;
using proto::Stand;

absl::StatusOr<std::unique_ptr<ScriptClient>> ScriptClient::Join(
    std::unique_ptr<Connections> connections, proto::Ready ready) {
  std::unique_ptr<ScriptClient> self(new ScriptClient(std::move(connections)));
  RETURN_IF_ERROR(Layout::Make(ready.tensors()).status());
  RETURN_IF_ERROR(self->connections_->AwaitWelcome());
  Control message;
  ready.set_kind(proto::Ready::PROGRAM);
  *message.mutable_ready() = std::move(ready);
  self->connections_->Tell(std::move(message));
  self->connections_->meter().SetActivity(Heartbeat::IDLE);
  while (!self->rounds_) {
    ASSIGN_OR_RETURN(const Control instruction, self->connections_->NextInstruction());
    if (instruction.has_setup()) RETURN_IF_ERROR(self->Connect(instruction.setup()));
  }
  return self;
}

absl::Status ScriptClient::Connect(const proto::Setup& setup) {
  if (!rounds_) {
    job_ = setup.job();
    ASSIGN_OR_RETURN(tables_, Layout::Make(setup.tensors(), job_.slices()));
    ASSIGN_OR_RETURN(Segment buffers,
                     Segment::MakeUpTo(kSumArenaBytes, SharesMemory(Synchronous(job_))));
    rounds_.emplace(*connections_, tables_, job_, std::move(buffers));
  }
  // Only the next setup can cut it short.
  const absl::Status status = rounds_->tensors().Connect(setup);
  return absl::IsAborted(status) ? absl::OkStatus() : status;
}

absl::Status ScriptClient::Begin(Stand stand, proto::CheckIn check_in) {
  rounds_->Drop();
  witnessed_.reset();
  stand_ = std::move(stand);
  stand_.set_call(call_);
  stand_.set_step(reporter_.steps());
  stand_.set_previous_digest(previous_digest_);
  check_in_ = std::move(check_in);
  is_stand_told_ = false;
  if (IsRound(stand_)) return is_halted_ ? absl::OkStatus() : StartRound();
  if (stand_.is_safe()) team_.set_must_meet(false);
  if (stand_.kind() == Stand::VALIDATED) {
    for (const proto::RoundResult::Note& note : rounds_->result().rest.notes()) {
      stand_.set_samples(stand_.samples() + note.samples());
      for (const proto::Metric& metric : note.metrics())
        AddMetric(metric, *stand_.mutable_metrics());
    }
  }
  if (leads() || stand_.kind() == Stand::RAISED) reporter_.Flush();
  SendStand();
  return absl::OkStatus();
}

void ScriptClient::SendStand() {
  Control message;
  (*message.mutable_stand() = stand_).set_is_halted(is_halted_);
  connections_->Tell(std::move(message));
  is_stand_told_ = true;
}

absl::Status ScriptClient::StartRound() {
  is_stand_told_ = false;
  compared_.clear();
  to_witness_.clear();
  if (stand_.kind() == Stand::SUM && !stand_.has_streams() && !team_.checks().empty()) {
    const proto::Plan plan = RoundPlan(team_, stand_.slices(), /*has_streams=*/false);
    for (const proto::Team::Check& check : team_.checks()) {
      const auto slice = static_cast<int>(
          std::ranges::find(plan.slice_workers(), check.newcomer()) - plan.slice_workers().begin());
      if (slice == stand_.slices()) continue;
      compared_[slice] = check.newcomer();
      if (check.witness() == connections_->welcome().rank()) to_witness_.push_back(slice);
    }
  }
  return rounds_->Begin(stand_, check_in_, team_);
}

absl::StatusOr<ScriptClient::Event> ScriptClient::Next() {
  taken_.clear();
  while (true) {
    absl::StatusOr<Event> event = absl::AbortedError("");
    if (IsRound(stand_) && !is_halted_) event = RunRound();
    if (absl::IsAborted(event.status())) {
      if (is_halted_ && !is_stand_told_) {
        reporter_.Flush();
        SendStand();
      }
      connections_->meter().SetActivity(Heartbeat::WAITING);
      ASSIGN_OR_RETURN(const Control instruction, connections_->NextInstruction());
      ASSIGN_OR_RETURN(const std::optional<Event> news, Follow(instruction));
      if (!news) continue;
      event = *news;
    }
    connections_->meter().SetActivity(Heartbeat::COMPUTE);
    return event;
  }
}

absl::StatusOr<ScriptClient::Event> ScriptClient::RunRound() {
  // After this the scheduler is told, in case the other workers are in another call.
  constexpr absl::Duration kSuspiciousWait = absl::Milliseconds(500);
  RETURN_IF_ERROR(connections_->Check());
  witnessed_ = to_witness_.empty() ? std::nullopt : std::optional(to_witness_.back());
  if (const std::optional<int> slice = witnessed_ ? witnessed_ : rounds_->NextSlice()) {
    slice_ = *slice;
    return Event{Event::kSlice, slice_, compared_.contains(slice_)};
  }
  for (const absl::Time start = connections_->Now();;) {
    ASSIGN_OR_RETURN(const bool is_over, rounds_->TryToEnd());
    if (is_over) return EndCall();
    if (!is_stand_told_ && connections_->Now() - start > kSuspiciousWait) SendStand();
    connections_->meter().SetActivity(Heartbeat::WAITING);
    RETURN_IF_ERROR(connections_->Wait());
  }
}

ScriptClient::Event ScriptClient::EndCall() {
  if (stand_.kind() == Stand::SUM) {
    reporter_.AddRound(rounds_->result().rest);
    for (const auto& [slice, newcomer] : std::exchange(compared_, {})) {
      auto& checks = *team_.mutable_checks();
      checks.erase(std::ranges::find(checks, newcomer, &proto::Team::Check::newcomer));
    }
  } else if (stand_.kind() != Stand::USE_TABLES) {
    reporter_.Resume();
  }
  is_leader_ =
      leads() && call_ >= team_.leads_from_call() && reporter_.steps() >= team_.leads_from_step();
  previous_digest_ = stand_.digest();
  courier_.WithdrawOffer();
  ++call_;
  return {};
}

absl::StatusOr<std::optional<ScriptClient::Event>> ScriptClient::Follow(
    const Control& instruction) {
  if (instruction.has_setup()) {
    RETURN_IF_ERROR(Connect(instruction.setup()));
  } else if (instruction.has_halt()) {
    is_halted_ = true;
    if (IsRound(stand_)) is_stand_told_ = false;
    witnessed_.reset();
    compared_.clear();
    rounds_->Drop();
    rounds_->tensors().Reset(instruction.halt(), 0);
    reporter_.Flush();
  } else if (instruction.has_team() && !instruction.team().members().empty()) {
    is_halted_ = false;
    team_ = instruction.team();
    rounds_->tensors().Reset(team_.generation(), 0);
    if (IsRound(stand_)) RETURN_IF_ERROR(StartRound());
  } else if (instruction.has_proceed() && !IsRound(stand_)) {
    proceed_ = instruction.proceed();
    reporter_.Forget();
    return EndCall();
  } else if (instruction.has_give()) {
    parcel_ = instruction.give();
    if (parcel_.purpose() != Parcel::RESULT) return Event{Event::kGive};
    std::vector<Bytes> tensors = rounds_->Pack(parcel_);
    RETURN_IF_ERROR(courier_.Offer(parcel_, std::move(tensors)));
  } else if (instruction.has_fetch_piece()) {
    courier_.OnFetch(instruction.fetch_piece());
  } else if (instruction.has_parcel()) {
    RETURN_IF_ERROR(courier_.OnParcel(instruction.parcel()));
  } else if (instruction.has_piece()) {
    RETURN_IF_ERROR(courier_.OnPiece(instruction.piece()));
  } else if (instruction.has_parcel_done()) {
    RETURN_IF_ERROR(courier_.OnDone(instruction.parcel_done()));
    return OnParcelWhole();
  }
  return std::nullopt;
}

absl::StatusOr<std::optional<ScriptClient::Event>> ScriptClient::OnParcelWhole() {
  parcel_ = courier_.parcel();
  if (parcel_.purpose() == Parcel::RESULT) {
    RETURN_IF_ERROR(rounds_->Unpack(courier_.TakeTensors(), stand_.kind() == Stand::SUM));
    return EndCall();
  }
  taken_ = courier_.TakeTensors();
  if (parcel_.has_call()) {
    call_ = parcel_.call();
    reporter_.StartAt(parcel_.step());
    reporter_.Resume();
  }
  return Event{Event::kTaken};
}

absl::Status ScriptClient::Offer(Parcel parcel, std::vector<Bytes> tensors) {
  parcel.set_generation(parcel_.generation());
  parcel.set_purpose(parcel_.purpose());
  return courier_.Offer(parcel, std::move(tensors));
}

absl::Status ScriptClient::Write(int tensor, const void* values, double scale) {
  if (!is_summing() || rounds_->Write(tensor, values, scale)) return absl::OkStatus();
  return BadInput("the gradient of ", rounds_->layout().tensors()[tensor].name(),
                  " came twice for one slice; give torch.utils.checkpoint use_reentrant=False");
}

void ScriptClient::PushRows(int table, std::span<const int64_t> ids,
                            std::span<const float> gradients) {
  if (is_summing()) rounds_->tensors().PushRows(table, ids, gradients);
}

void ScriptClient::Compare(proto::Sample sample) {
  if (!compared_.contains(slice_)) return;
  sample.set_newcomer(compared_[slice_]);
  sample.set_call(call_);
  Control message;
  *message.mutable_sample() = std::move(sample);
  connections_->Tell(std::move(message));
}

void ScriptClient::EndSlice(proto::RoundResult::Note note) {
  connections_->meter().AddSamples(note.samples());
  if (std::exchange(witnessed_, std::nullopt)) {
    to_witness_.pop_back();
  } else if (rounds_->is_in_slice()) {
    rounds_->EndSlice(std::move(note));
  }
}

absl::Status ScriptClient::PullRows(int table, std::span<const int64_t> ids,
                                    std::span<float> rows) {
  RETURN_IF_ERROR(CheckRowIds(tables_.tensors()[table], ids));
  while (true) {
    absl::Status status = connections_->Check();
    if (status.ok()) status = rounds_->tensors().PullRows(table, ids, 0, rows);
    if (!absl::IsAborted(status)) return status;
    // Outside a call that is a halt or a setup. Either begins a generation, so no answer gets mixed
    // up.
    ASSIGN_OR_RETURN(const Control instruction, connections_->NextInstruction());
    RETURN_IF_ERROR(Follow(instruction).status());
  }
}

}  // namespace lockstep
