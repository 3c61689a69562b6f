#include "scheduler/checkpoint_clock.h"

namespace lockstep {

void CheckpointClock::Start(const Checkpoint& origin, const proto::Manifest& manifest) {
  if (context_.job.resume()) {
    saved_step_ = origin.manifest.step();
    context_.effects.resumes_at_epoch = origin.manifest.course().epoch();
    return;
  }
  context_.ToDisk(SchedulerEffects::Begin{manifest, /*has_values=*/false});
  Commit({manifest});
}

bool CheckpointClock::IsDueByCount(int64_t step) const {
  const int64_t period = context_.job.checkpoint_steps();
  return period > 0 && step / period > last_cut_ / period;
}

bool CheckpointClock::IsOlderThan(absl::Duration age) const {
  // A large model or a slow disk must not make the job spend its time on being saved.
  const absl::Duration least = std::max(age, std::min(10 * last_duration_, absl::Minutes(30)));
  return context_.job.checkpoint_steps() == 0 && context_.now - last_time_ >= least;
}

void CheckpointClock::NoteCut(int64_t step) {
  last_cut_ = step;
  last_time_ = context_.now;
}

void CheckpointClock::Commit(SchedulerEffects::Commit commit) {
  context_.ToDisk(std::move(commit));
  is_writing_ = true;
}

void CheckpointClock::OnSaved(const CheckpointWriter::Outcome& outcome, bool is_routine) {
  is_writing_ = false;
  is_owed_ = WasCutOff(outcome);
  if (is_owed_) return;
  const absl::Status& status = outcome.checkpoint;
  last_duration_ = context_.now - std::exchange(last_time_, context_.now);
  if (status.ok()) {
    saved_step_ = last_cut_;
    if (last_cut_ > 0)
      context_.Log("Checkpoint of step ", last_cut_, " written in ", DurationText(last_duration_));
  } else if (!is_failing_ || !is_routine) {
    context_.Warn(
        "the checkpoint of step ", last_cut_, " was not written: ", status.message(), "; ",
        saved_step_ ? absl::StrCat("that of step ", *saved_step_, " stays") : "there is none yet",
        is_routine ? ", and training goes on and tries again" : "");
  }
  is_failing_ = !status.ok();
}

void CheckpointClock::AddToStatus(proto::JobStatus& status) const {
  if (saved_step_) status.set_checkpoint_step(*saved_step_);
}

}  // namespace lockstep
