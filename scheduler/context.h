#pragma once

#include "net/protocol.h"
#include "protocol/outcome.h"
#include "scheduler/effects.h"
#include "scheduler/roster.h"

namespace lockstep {

class JobKind;

// What all parts of the scheduler's core see, and where they leave their effects.
struct Context {
  proto::Control& Send(const std::string& peer, Bytes payload = {}) {
    proto::Control& control =
        effects.messages.emplace_back(peer, proto::Control(), std::move(payload)).control;
    control.set_protocol_version(kProtocolVersion);
    return control;
  }
  template <typename... Parts>
  void Log(const Parts&... parts) {
    effects.lines.push_back({SchedulerEffects::Severity::kInfo, absl::StrCat(parts...)});
  }
  template <typename... Parts>
  void Warn(const Parts&... parts) {
    effects.lines.push_back(
        {SchedulerEffects::Severity::kWarning, absl::StrCat("warning: ", parts...)});
  }
  void ToDisk(SchedulerEffects::DiskWork work) {
    if (disk_backlog++ == 0) disk_busy_since = now;
    effects.disk.push_back(std::move(work));
  }
  // Bytes for the disk are asked of nodes only while this holds, so a slow disk costs no memory.
  bool disk_has_room() const { return disk_backlog < 8; }
  // Ends the job, unless it has ended. The core tells the nodes once the event has been handled.
  void End(const proto::Outcome& how) { outcome = outcome.value_or(how); }
  template <typename... Parts>
  void End(int exit_status, const Parts&... parts) {
    End(OutcomeOf(exit_status, absl::StrCat(parts...)));
  }
  absl::Duration Elapsed() const { return now - start + time_away; }
  void Serialize(Snapshot& snapshot) {
    snapshot(job, start, now, time_away, generation, disk_backlog, disk_busy_since, step_to_save,
             interruption, outcome);
    if (snapshot.is_reading()) effects = {};  // Of the parts that were made to be read into.
  }

  proto::Job job;
  const Roster& roster;
  absl::Time start;
  absl::Time now = start;    // Of the event in hand.
  absl::Duration time_away;  // Without a scheduler. `now` leaves it out.
  JobKind* kind = nullptr;   // Not in snapshots.
  uint32_t generation = 0;   // The latest, of setups, positions, plans and holds alike.
  int disk_backlog = 0;      // Work that the disk has not answered.
  absl::Time disk_busy_since;
  int64_t step_to_save = 0;  // A checkpoint of this step or a later one is due at once.
  std::optional<proto::Outcome> interruption;  // How the job is to end, after a last checkpoint.
  std::optional<proto::Outcome> outcome;
  SchedulerEffects effects;
};

// The error of a job that cannot go on since it has lost nodes. The last loss is named as its
// cause.
template <typename... Parts>
absl::Status TooFewNodes(const Parts&... parts) {
  return absl::ResourceExhaustedError(absl::StrCat(parts...));
}
inline bool IsTooFewNodes(const absl::Status& status) { return absl::IsResourceExhausted(status); }

}  // namespace lockstep
