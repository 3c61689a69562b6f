#pragma once

#include "scheduler/reporter.h"
#include "scheduler/workload.h"

namespace lockstep {

// Follows a script from meeting to meeting, for the log, the metrics and the status. The script's
// number of epochs becomes the job's.
class ScriptLog {
 public:
  // Both must outlive it.
  ScriptLog(Context& context, const Workload& workload) : context_(context), workload_(workload) {}

  void LogOpening(const std::vector<std::string>& notes);
  void Restore(const proto::Manifest& manifest);
  proto::Manifest Describe() const {
    return workload_.Describe(context_.job, cursor_, reporter_.tallies());
  }
  int64_t steps_done() const { return reporter_.steps_done(); }
  int64_t most_steps_done() const { return reporter_.most_steps_done(); }

  // Any worker may send a report, and the first one counts. False if one makes no sense.
  bool AddSteps(const proto::StepReports& reports);
  // Call it once for each meeting, with the leader's stand.
  absl::Status OnMeeting(const proto::Stand& stand);
  // Call it for each STEP, also for one that the job has resumed at.
  void NotePass(const proto::Stand& stand);
  void AddMetricsTo(proto::Proceed& proceed) const;

  // The pass in hand, or the last one, as `team` runs it.
  proto::Plan PlanOf(const proto::Team& team) const;
  bool is_closed() const { return last_meeting_ == proto::Stand::CLOSE; }
  void AddToStatus(proto::JobStatus& status) const;

  void Serialize(Snapshot& snapshot) { snapshot(reporter_, cursor_, last_meeting_, pass_, jobs_); }

 private:
  Context& context_;
  const Workload& workload_;
  Reporter reporter_{context_, workload_.layout};
  proto::Cursor cursor_;
  proto::Stand::Kind last_meeting_ = proto::Stand::START;
  proto::Stand pass_;  // The last STEP.
  int jobs_ = 0;
};

}  // namespace lockstep
