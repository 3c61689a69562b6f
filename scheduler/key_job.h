#pragma once

#include <map>

#include "scheduler/effects.h"
#include "scheduler/roster.h"

namespace lockstep {

// The scheduler's small part in a job whose programs push and pull keys as they like: it introduces
// the nodes, and ends the job when the workers wait for one another.
class KeyJob {
 public:
  // Both references must outlive it.
  KeyJob(const proto::Job& job, Roster& roster, SchedulerEffects& effects);

  // False for a message that does not fit. An error ends the job.
  absl::StatusOr<bool> OnMessage(Member& from, const proto::Control& message,
                                 SchedulerEffects& effects);
  void OnLeft(const Member& worker, SchedulerEffects& effects) const;

 private:
  const proto::Job& job_;
  Roster& roster_;
  proto::Setup setup_;
  std::map<int, proto::Stall> stalls_;  // Each server's latest.
};

}  // namespace lockstep
