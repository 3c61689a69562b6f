#pragma once

#include <string>
#include <vector>

#include "absl/time/time.h"
#include "proto/control.pb.h"
#include "scheduler/effects.h"
#include "scheduler/roster.h"

namespace lockstep {

// Makes one line of the log of each loss and each arrival: what happened, what was done, and what
// it cost. The line waits until that is known, unless the job has to wait for long.
class Incidents {
 public:
  // `what` is such as "worker 1 on b was lost (...)".
  void NoteLoss(std::string what, const Member& node, int64_t slices, absl::Time now);
  void NoteArrival(const Member& worker) { arrivals_.push_back(&worker); }
  void NoteRollback(int64_t from_step, int64_t to_step, int64_t servers);

  // The job cannot go on until `what`.
  void Wait(const std::string& what, absl::Time now, SchedulerEffects& effects);
  // Work goes on under `plan`.
  void Resolve(const proto::Plan& plan, absl::Time now, SchedulerEffects& effects);
  // For when the job ends first.
  void Flush(SchedulerEffects& effects);

 private:
  struct Loss {
    std::string what;
    std::string name;
    int64_t slices = 0;
    absl::Time time;
    bool is_logged = false;
  };

  std::vector<Loss> losses_;
  std::vector<const Member*> arrivals_;
  std::string rollback_;
};

}  // namespace lockstep
