#pragma once

#include <functional>
#include <optional>

#include "checkpoint/writer.h"
#include "scheduler/server_group.h"

namespace lockstep {

// Takes one checkpoint at a time while training goes on: has the servers agree on the step, streams
// their blocks to the disk, and adds what the scheduler knew at that step.
class Checkpointer {
 public:
  enum class Purpose : uint8_t { kRoutine, kStop, kResult };

  // `describe` gives the manifest of the steps reported so far. `job` and `layout` must outlive it.
  Checkpointer(const proto::Job& job, const Layout& layout,
               std::function<proto::Manifest()> describe, absl::Time now)
      : job_(job), layout_(layout), describe_(std::move(describe)), last_time_(now) {}

  bool is_idle() const { return state_ == State::kIdle; }
  bool is_writing() const { return state_ == State::kWriting; }
  std::optional<int64_t> saved_step() const { return saved_step_; }
  int64_t last_cut() const { return last_cut_; }
  // Whether the default schedule wants one, at an epoch's end or elsewhere.
  bool IsDue(bool at_epochs_end, absl::Time now) const;

  // Step 0 needs only its manifest. A resumed job has its checkpoint.
  void SaveStart(absl::Time now, SchedulerEffects& effects);
  void NoteSaved(int64_t step) { saved_step_ = step; }
  // Forgets what was being fetched from servers that now start again at `step`.
  void Reset(int64_t step);

  // The first is for a step that no server can pass, and the second finds one.
  void CutAt(int64_t step, Purpose purpose, const ServerGroup& group, absl::Time now,
             SchedulerEffects& effects);
  void CutSoon(Purpose purpose, uint32_t generation, const ServerGroup& group,
               SchedulerEffects& effects);

  // Call it after each step's report.
  void OnStep(int64_t steps_done);
  // False for a message that does not fit.
  bool OnMessage(const Member& server, const proto::Control& message, const Bytes& payload,
                 const ServerGroup& group, absl::Time now, SchedulerEffects& effects);
  Purpose OnSaved(const CheckpointWriter::Outcome& outcome, absl::Time now,
                  SchedulerEffects& effects);

 private:
  enum class State : uint8_t { kIdle, kHolding, kFetching, kWriting };

  void Fetch(const ServerGroup& group, SchedulerEffects& effects);

  const proto::Job& job_;
  const Layout& layout_;
  const std::function<proto::Manifest()> describe_;
  State state_ = State::kIdle;
  Purpose purpose_ = Purpose::kRoutine;
  Answers held_;
  BlockWindow window_;
  int64_t last_cut_ = 0;
  std::optional<proto::Manifest> manifest_;  // Once the cut's step is reported.
  std::vector<int64_t> skipped_updates_;
  std::optional<int64_t> saved_step_;
  absl::Time last_time_;  // When the last began or ended.
  absl::Duration last_duration_;
  bool is_failing_ = false;
};

}  // namespace lockstep
