#include "scheduler/checkpointer.h"

#include "job/job.h"

namespace lockstep {

void Checkpointer::Reset(int64_t step) {
  state_ = State::kIdle;
  clock_.GoBackTo(step);
}

void Checkpointer::Tend(int64_t step, bool is_within_training) {
  if (!is_idle()) return;
  if (context_.interruption) {
    CutSoon(Purpose::kStop);
  } else if (clock_.IsDueByCount(step)) {
    // At a pass's end it waits for validation and the epoch's line, so that neither is redone.
    if (is_within_training) CutAt(step, Purpose::kRoutine);
  } else if (clock_.IsDueByTime(step)) {
    CutSoon(Purpose::kRoutine);
  }
}

void Checkpointer::OnEpochEnd(int64_t step) {
  if (is_idle() && clock_.IsDueAtEpochEnd()) CutAt(step, Purpose::kRoutine);
}

void Checkpointer::SaveResult(int64_t step) {
  if (is_idle()) CutAt(step, Purpose::kResult);
}

void Checkpointer::CutSoon(Purpose purpose) {
  purpose_ = purpose;
  state_ = State::kHolding;
  proto::Control message;
  message.set_hold(++context_.generation);
  held_ = Answers(servers_.servers(), message.hold());
  servers_.SendToAll(message);
}

void Checkpointer::CutAt(int64_t step, Purpose purpose) {
  proto::Control message;
  message.mutable_cut()->set_step(step);
  message.mutable_cut()->set_last(purpose != Purpose::kRoutine);
  servers_.SendToAll(message);
  purpose_ = purpose;
  state_ = State::kFetching;
  clock_.NoteCut(step);
  window_ = BlockWindow(layout_.num_blocks());
  proto::Manifest manifest = describe_();
  manifest_ = manifest.step() == step ? std::optional(manifest) : std::nullopt;
  manifest.set_step(step);
  context_.ToDisk(
      SchedulerEffects::Begin{.manifest = std::move(manifest), .of_model = workload_.metadata});
  Fetch();
}

void Checkpointer::OnStep(int64_t step) {
  if (state_ == State::kFetching && step == clock_.last_cut()) manifest_ = describe_();
}

void Checkpointer::Fetch() {
  if (state_ != State::kFetching) return;
  while (const std::optional<int> block = context_.disk_has_room() ? window_.Next() : std::nullopt)
    context_.Send(servers_.ServerOf(*block).peer).set_fetch(*block);
  // The server of chunk 0 reports a step before it sends that step's chunk.
  if (!window_.done() || !manifest_) return;
  clock_.Commit({*manifest_, purpose_ == Purpose::kResult});
  state_ = State::kIdle;
}

bool Checkpointer::OnMessage(const Member& server, const proto::Control& message,
                             const Bytes& payload) {
  if (message.has_held()) {
    if (state_ != State::kHolding || !held_.Take(server, message.held())) return false;
    if (held_.complete()) CutAt(held_.newest(), purpose_);
    return true;
  }
  const int block = message.fetched().number();
  if (state_ != State::kFetching || block < 0 || block >= layout_.num_blocks()) return false;
  if (std::ssize(payload.floats()) != layout_.BlockValues(block) * (1 + NumMoments(context_.job)) ||
      !window_.Finish(block))
    return false;
  context_.ToDisk(SchedulerEffects::Write{block, payload});
  Fetch();
  return true;
}

std::optional<Checkpointer::Purpose> Checkpointer::OnSaved(
    const CheckpointWriter::Outcome& outcome) {
  clock_.OnSaved(outcome, purpose_ == Purpose::kRoutine);
  return WasCutOff(outcome) ? std::nullopt : std::optional(purpose_);
}

}  // namespace lockstep
