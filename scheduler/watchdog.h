#pragma once

#include "scheduler/losses.h"

namespace lockstep {

// Holds the job's deadlines: --start_timeout and --node_timeout for each node, and --step_timeout
// for the job as a whole.
class Watchdog {
 public:
  // All three must outlive it.
  Watchdog(Context& context, const Programs& programs, Losses& losses)
      : context_(context), programs_(programs), losses_(losses) {}

  void NoteProgress() { last_progress_ = context_.now; }
  void CheckMembers();
  void CheckProgress();
  void CheckDisk();

  void Serialize(Snapshot& snapshot) {
    snapshot(last_progress_, last_warning_, last_disk_warning_, last_check_, stood_still_,
             thawed_at_);
  }

 private:
  void CheckOwnAbsence();
  std::vector<const Member*> BusyWorkers() const;
  std::string Disk() const { return "the disk of " + context_.job.out(); }
  // Whom the job waits for, such as "worker 2 on b (computing, step 7)".
  std::string Laggards() const;

  Context& context_;
  const Programs& programs_;
  Losses& losses_;
  absl::Time last_progress_ = context_.start;
  absl::Time last_warning_ = absl::InfinitePast();
  absl::Time last_disk_warning_ = absl::InfinitePast();
  absl::Time last_check_ = context_.start;
  // The last time that the scheduler itself stood still for longer than its nodes wait.
  absl::Duration stood_still_;
  absl::Time thawed_at_ = absl::InfinitePast();
};

}  // namespace lockstep
