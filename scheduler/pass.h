#pragma once

#include "scheduler/assigner.h"
#include "scheduler/clipper.h"
#include "scheduler/native_passes.h"
#include "scheduler/reporter.h"

namespace lockstep {

// Runs one pass over the data, for training or validation, to its end. Whenever its workers change,
// it assigns the slices again and issues the plan under a new generation.
//
// Servers get a training plan before workers do, so no push can outrun it, and their answers say at
// which step the workers start.
class Pass {
 public:
  enum class State : uint8_t { kAssigning, kAwaitingServers, kRunning, kOver };

  // All of these must outlive the pass.
  struct Parts {
    Context& context;
    const ServerGroup& servers;
    const NativePasses& passes;
    Assigner& assigner;
    Reporter& reporter;
    Incidents& incidents;
  };

  Pass(const Parts& parts, proto::Plan plan) : parts_(parts), plan_(std::move(plan)) {}

  State state() const { return state_; }
  const proto::Plan& plan() const { return plan_; }

  // Takes a server's answer to a plan or its squared norms, or a worker's validation report. One
  // that belongs to an earlier plan is ignored. False if it makes no sense.
  bool OnMessage(const Member& from, const proto::Control& message);
  void OnWorkerSetUp(const Member& worker) { has_newcomer_ |= parts_.assigner.CanWork(worker); }
  // Returns how many slices the worker had.
  int64_t OnWorkerGone(const Member& worker);
  absl::Status Advance();

  void Serialize(Snapshot& snapshot) {
    snapshot(plan_, state_, accepted_, done_, clipper_, has_newcomer_);
  }

 private:
  absl::StatusOr<std::optional<std::string>> Assign(proto::Plan& plan);
  absl::Status ConsiderNewcomers();
  absl::Status IssuePlan();
  absl::Status OnPlanAccepted();
  void SendToWorkers();
  absl::Status End(int64_t step);

  const Parts parts_;
  proto::Plan plan_;
  State state_ = State::kAssigning;
  Answers accepted_;
  Answers done_;
  Clipper clipper_;
  bool has_newcomer_ = false;
};

}  // namespace lockstep
