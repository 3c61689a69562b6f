#include "scheduler/checkpointer.h"

#include "job/job.h"

namespace lockstep {

bool Checkpointer::IsDue(bool at_epochs_end, absl::Time now) const {
  const absl::Duration usual = at_epochs_end ? absl::Seconds(5) : absl::Minutes(3);
  // A large model must not spend its time on being saved.
  return is_idle() && job_.checkpoint_steps() == 0 &&
         now - last_time_ >= std::max(usual, std::min(10 * last_duration_, absl::Minutes(3)));
}

void Checkpointer::SaveStart(absl::Time now, SchedulerEffects& effects) {
  manifest_ = describe_();
  last_time_ = now;
  effects.disk.emplace_back(SchedulerEffects::Begin{*manifest_, /*has_values=*/false});
  effects.disk.emplace_back(SchedulerEffects::Commit{*manifest_});
  state_ = State::kWriting;
}

void Checkpointer::Reset(int64_t step) {
  state_ = State::kIdle;
  last_cut_ = step;
}

void Checkpointer::CutSoon(Purpose purpose, uint32_t generation, const ServerGroup& group,
                           SchedulerEffects& effects) {
  purpose_ = purpose;
  state_ = State::kHolding;
  held_ = Answers(group.servers(), generation);
  proto::Control message;
  message.set_hold(generation);
  group.SendToAll(message, effects);
}

void Checkpointer::CutAt(int64_t step, Purpose purpose, const ServerGroup& group, absl::Time now,
                         SchedulerEffects& effects) {
  proto::Control message;
  message.mutable_cut()->set_step(step);
  message.mutable_cut()->set_last(purpose != Purpose::kRoutine);
  group.SendToAll(message, effects);
  purpose_ = purpose;
  state_ = State::kFetching;
  last_cut_ = step;
  last_time_ = now;
  window_ = BlockWindow(layout_.num_blocks());
  skipped_updates_.assign(layout_.tensors().size(), 0);
  proto::Manifest manifest = describe_();
  manifest_ = manifest.step() == step ? std::optional(manifest) : std::nullopt;
  manifest.set_step(step);
  effects.disk.emplace_back(SchedulerEffects::Begin{std::move(manifest)});
  Fetch(group, effects);
}

void Checkpointer::OnStep(int64_t steps_done) {
  if (state_ == State::kFetching && steps_done == last_cut_) manifest_ = describe_();
}

void Checkpointer::Fetch(const ServerGroup& group, SchedulerEffects& effects) {
  while (const std::optional<int> block = window_.Next())
    effects.Send(group.ServerOf(*block).peer).set_fetch(*block);
  // The server of chunk 0 reports a step before it sends that step's chunk.
  if (!window_.done() || !manifest_) return;
  manifest_->mutable_skipped_updates()->Assign(skipped_updates_.begin(), skipped_updates_.end());
  effects.disk.emplace_back(SchedulerEffects::Commit{*manifest_, purpose_ == Purpose::kResult});
  state_ = State::kWriting;
}

bool Checkpointer::OnMessage(const Member& server, const proto::Control& message,
                             const Bytes& payload, const ServerGroup& group, absl::Time now,
                             SchedulerEffects& effects) {
  if (message.has_held()) {
    if (state_ != State::kHolding || !held_.Take(server, message.held())) return false;
    if (held_.complete()) CutAt(held_.newest(), purpose_, group, now, effects);
    return true;
  }
  const int block = message.fetched().number();
  if (state_ != State::kFetching || block < 0 || block >= layout_.num_blocks()) return false;
  const std::vector<Layout::Part> parts = layout_.PartsOf(block);
  if (std::ssize(payload.floats()) != layout_.BlockValues(block) * (1 + NumMoments(job_)) ||
      message.fetched().skipped_updates_size() != std::ssize(parts) || !window_.Finish(block))
    return false;
  for (int i = 0; i < std::ssize(parts); ++i)
    skipped_updates_[parts[i].tensor] = message.fetched().skipped_updates(i);
  effects.disk.emplace_back(SchedulerEffects::Write{block, payload});
  Fetch(group, effects);
  return true;
}

Checkpointer::Purpose Checkpointer::OnSaved(const CheckpointWriter::Outcome& outcome,
                                            absl::Time now, SchedulerEffects& effects) {
  state_ = State::kIdle;
  last_duration_ = now - std::exchange(last_time_, now);
  if (outcome.checkpoint.ok()) {
    saved_step_ = last_cut_;
    if (last_cut_ > 0)
      effects.Log("Checkpoint of step ", last_cut_, " written in ", DurationText(last_duration_));
  } else if (!is_failing_ || purpose_ != Purpose::kRoutine) {
    effects.Warn(
        "the checkpoint of step ", last_cut_, " was not written: ", outcome.checkpoint.message(),
        "; ",
        saved_step_ ? absl::StrCat("that of step ", *saved_step_, " stays") : "there is none yet",
        purpose_ == Purpose::kRoutine ? ", and training goes on and tries again" : "");
  }
  is_failing_ = !outcome.checkpoint.ok();
  return purpose_;
}

}  // namespace lockstep
