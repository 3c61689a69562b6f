#pragma once

#include <optional>

#include "scheduler/context.h"

namespace lockstep {

// Knows which checkpoint is the last, says when the next is due, and logs how each one has gone.
class CheckpointClock {
 public:
  // `context` must outlive it.
  explicit CheckpointClock(Context& context) : context_(context) {}

  // A resumed job has its checkpoint. Otherwise it writes that of step 0, which is only `manifest`.
  void Start(const Checkpoint& origin, const proto::Manifest& manifest);
  bool is_writing() const { return is_writing_; }
  int64_t last_cut() const { return last_cut_; }
  std::optional<int64_t> saved_step() const { return saved_step_; }
  void NoteSaved(int64_t step) { saved_step_ = step; }
  void GoBackTo(int64_t step) { last_cut_ = step; }

  // `step` counts the steps reported. With --checkpoint_steps, age makes none due.
  bool IsDueByCount(int64_t step) const;
  bool IsDueByTime(int64_t step) const {
    return step > last_cut_ &&
           (is_owed_ || last_cut_ < context_.step_to_save || IsOlderThan(absl::Minutes(3)));
  }
  bool IsDueAtEpochEnd() const { return IsOlderThan(absl::Seconds(5)); }

  void NoteCut(int64_t step);
  void NoteCutOff() { is_owed_ = true; }
  void Commit(SchedulerEffects::Commit commit);
  void RepeatLostWork() {
    if (is_writing_) Commit({});
  }
  void OnSaved(const CheckpointWriter::Outcome& outcome, bool is_routine);
  void AddToStatus(proto::JobStatus& status) const;

  void Serialize(Snapshot& snapshot) {
    snapshot(last_cut_, saved_step_, last_time_, last_duration_, is_writing_, is_failing_,
             is_owed_);
  }

 private:
  bool IsOlderThan(absl::Duration age) const;

  Context& context_;
  int64_t last_cut_ = 0;
  std::optional<int64_t> saved_step_;
  absl::Time last_time_ = context_.now;  // When the last began or ended.
  absl::Duration last_duration_;
  bool is_writing_ = false;
  bool is_failing_ = false;
  bool is_owed_ = false;  // The last was cut off.
};

}  // namespace lockstep
