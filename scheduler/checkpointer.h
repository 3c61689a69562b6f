#pragma once

#include <functional>
#include <optional>

#include "scheduler/checkpoint_clock.h"
#include "scheduler/server_group.h"

namespace lockstep {

// Takes a native job's checkpoints, one at a time, while training goes on: it has the
// servers agree on the step, streams their blocks to the disk, and adds what the scheduler knew at
// that step.
class Checkpointer {
 public:
  enum class Purpose : uint8_t { kRoutine, kBest, kStop, kResult };

  // `describe` gives the manifest of the steps reported so far. The references must outlive it.
  Checkpointer(Context& context, const Workload& workload, const ServerGroup& servers,
               std::function<proto::Manifest()> describe)
      : context_(context), workload_(workload), servers_(servers), describe_(std::move(describe)) {}

  bool is_writing() const { return clock_.is_writing(); }
  CheckpointClock& clock() { return clock_; }
  const CheckpointClock& clock() const { return clock_; }

  // Forgets what was being fetched from servers that now start again at `step`.
  void Reset(int64_t step);

  // Each begins a checkpoint if one is due and none is under way. `step` counts the steps reported.
  void Tend(int64_t step, bool is_within_training);
  void OnEpochEnd(int64_t step);
  void Save(int64_t step, Purpose purpose);  // No pass may be under way.

  // Asks for as many blocks as the disk has room for, and commits after the last.
  void Fetch();
  // Call it after each step's report.
  void OnStep(int64_t step);
  // False for a message that does not fit.
  bool OnMessage(const Member& server, const proto::Control& message, const Bytes& payload);
  // Nothing if it has to be taken again.
  std::optional<Purpose> OnSaved(const CheckpointWriter::Outcome& outcome);

  void RepeatLostWork();
  void Serialize(Snapshot& snapshot) {
    snapshot(state_, purpose_, generation_, held_, window_, clock_, manifest_);
  }

 private:
  enum class State : uint8_t { kIdle, kHolding, kFetching };

  bool ends_job() const { return purpose_ >= Purpose::kStop; }
  bool is_idle() const { return state_ == State::kIdle && !is_writing(); }
  // `step` must be one that no server can pass before it has heard of the cut.
  void CutAt(int64_t step, Purpose purpose);
  // Holds the servers where they are, and cuts at the newest step that any has reached.
  void CutSoon(Purpose purpose);

  Context& context_;
  const Workload& workload_;
  const Layout& layout_ = workload_.layout;
  const ServerGroup& servers_;
  const std::function<proto::Manifest()> describe_;
  State state_ = State::kIdle;
  Purpose purpose_ = Purpose::kRoutine;
  uint32_t generation_ = 0;  // Of the cut.
  Answers held_;
  BlockWindow window_;
  CheckpointClock clock_{context_};
  std::optional<proto::Manifest> manifest_;  // Once the cut's step is reported.
};

}  // namespace lockstep
