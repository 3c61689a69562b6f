#include "scheduler/checkpointer.h"

#include "job/job.h"
#include "scheduler/best_epoch.h"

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

void Checkpointer::Save(int64_t step, Purpose purpose) {
  if (is_idle()) CutAt(step, purpose);
}

// The blocks that were under way are lost, and the servers no longer have them as they were.
void Checkpointer::RepeatLostWork() {
  clock_.RepeatLostWork();
  if (state_ == State::kFetching) CutSoon(purpose_);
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
  message.mutable_cut()->set_generation(generation_ = ++context_.generation);
  message.mutable_cut()->set_step(step);
  purpose_ = purpose;
  message.mutable_cut()->set_last(ends_job());
  servers_.SendToAll(message);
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
  if (!window_.done() || !manifest_) return;
  clock_.Commit({.manifest = *manifest_,
                 .is_result = purpose_ == Purpose::kResult,
                 .is_best = IsAtBest(manifest_->tallies())});
  state_ = State::kIdle;
}

bool Checkpointer::OnMessage(const Member& server, const proto::Control& message,
                             const Bytes& payload) {
  if (message.has_held()) {
    if (state_ != State::kHolding || !held_.Take(server, message.held())) return false;
    if (held_.complete()) CutAt(held_.newest(), purpose_);
    return true;
  }
  if (message.fetched().generation() != generation_ || state_ == State::kHolding) return true;
  const int block = message.fetched().number();
  if (state_ != State::kFetching || block < 0 || block >= layout_.num_blocks()) return false;
  const int moments = layout_.frozen_blocks().Contains(block) ? 0 : NumMoments(context_.job);
  if (std::ssize(payload.floats()) != layout_.BlockValues(block) * (1 + moments) ||
      !window_.Finish(block))
    return false;
  context_.ToDisk(SchedulerEffects::Write{block, payload});
  Fetch();
  return true;
}

std::optional<Checkpointer::Purpose> Checkpointer::OnSaved(
    const CheckpointWriter::Outcome& outcome) {
  clock_.OnSaved(outcome, /*is_routine=*/purpose_ == Purpose::kRoutine ||
                              (purpose_ == Purpose::kBest && outcome.model.ok()));
  return WasCutOff(outcome) ? std::nullopt : std::optional(purpose_);
}

}  // namespace lockstep
