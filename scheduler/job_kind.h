#pragma once

#include "scheduler/context.h"

namespace lockstep {

// What the nodes are doing together: getting ready (Startup), following plans (Training), running
// scripts (ScriptJob), pushing and pulling keys (KeyJob), or making torch.distributed's calls
// (CollectiveJob). The core keeps track of who is there, and leaves the rest to
// this.
//
// The core calls Advance after each event. An error from any of these ends the job.
class JobKind {
 public:
  virtual ~JobKind() = default;

  // Whether the job goes on after the loss of a node that is not started again. Only then can it
  // also take further workers, and write a last checkpoint when it is interrupted.
  virtual bool can_recover() const { return false; }
  virtual bool can_restart_nodes() const { return true; }
  virtual std::string_view WhyNoneMayJoin() const {
    return "the job has not begun to train; join once it has";
  }
  // Whether the workers may be torch.distributed's ranks; see Programs.
  virtual bool may_have_ranks() const { return false; }
  virtual bool has_own_deadlines() const { return false; }  // In place of --step_timeout.
  // Why a worker that has just got ready does not fit the job, if it does not.
  virtual absl::Status CheckWorker(const Member& /*worker*/) const { return absl::OkStatus(); }

  // False for a message that does not fit the moment or its sender.
  virtual absl::StatusOr<bool> OnMessage(const Member& from, const proto::Control& message,
                                         const Bytes& payload) = 0;
  // `account` is such as "worker 1 on b was lost (...)". A worker that has left by choice has none.
  virtual void OnGone(const Member& node, std::optional<std::string> account) = 0;
  virtual absl::Status OnDisk(const DiskResult& /*result*/) { return absl::OkStatus(); }
  virtual absl::Status Advance() = 0;
  // For anything that must be in the log before its last line.
  virtual void OnEnd() {}
  // In a scheduler that has taken over: asks again for what the disk owed, and for lost cargo.
  virtual void RepeatLostWork() {}

  virtual void AddToStatus(proto::JobStatus& status) const = 0;
  virtual void Serialize(Snapshot& snapshot) = 0;
};

}  // namespace lockstep
