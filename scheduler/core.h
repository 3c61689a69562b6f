#pragma once

#include <optional>
#include <string>

#include "scheduler/key_job.h"
#include "scheduler/start.h"
#include "scheduler/training.h"

namespace lockstep {

inline int FailedStatus(int exit_status) {
  return exit_status > 0 && exit_status < 256 ? exit_status : kExitFailed;
}

inline proto::Outcome OutcomeWith(int exit_status, std::string_view reason) {
  proto::Outcome outcome;
  outcome.set_exit_status(exit_status);
  outcome.set_reason(reason);
  return outcome;
}

// The scheduler's decisions: who belongs to the job, when it starts, whom it gives up on, and how
// it ends. It takes an event and the time, and says what to do; it has no socket, file, thread or
// clock. A message that makes no sense is counted and changes nothing.
class SchedulerCore {
 public:
  // `job` has been through FitToWorkers or ResumeJob.
  SchedulerCore(proto::Job job, int num_workers, int num_servers, JobFiles files, absl::Time now);
  SchedulerCore(const SchedulerCore&) = delete;

  void OnMessage(const std::string& peer, const proto::Control& message, const Bytes& payload,
                 absl::Time now, SchedulerEffects& effects);
  // Its connection has closed, and has not come back in time.
  void OnPeerGone(const std::string& peer, absl::Time now, SchedulerEffects& effects);
  // Sends heartbeats and enforces deadlines. Call it once in each HeartbeatInterval.
  void OnTick(absl::Time now, SchedulerEffects& effects);
  void OnSaved(const CheckpointWriter::Outcome& outcome, absl::Time now, SchedulerEffects& effects);
  void OnOpened(FoundCheckpoint found, absl::Time now, SchedulerEffects& effects);

  // Writes a checkpoint and then stops. A second call stops at once.
  void Interrupt(int exit_status, const std::string& reason, absl::Time now,
                 SchedulerEffects& effects);
  // Ends the job, unless it has ended, and tells every node.
  void Stop(int exit_status, const std::string& reason, absl::Time now, SchedulerEffects& effects);

  const std::optional<proto::Outcome>& outcome() const { return outcome_; }
  // The job has ended, and its nodes have left or have had their time to.
  bool CanExit(absl::Time now) const;
  int64_t dropped_messages() const { return dropped_messages_; }
  proto::JobStatus Status(absl::Time now) const;

 private:
  void Admit(const std::string& peer, const proto::Control& message, absl::Time now,
             SchedulerEffects& effects);
  absl::StatusOr<bool> Handle(Member& from, const proto::Control& message, const Bytes& payload,
                              absl::Time now, SchedulerEffects& effects);
  bool OnReady(Member& worker, const proto::Ready& ready, absl::Time now,
               SchedulerEffects& effects);
  void OnFailure(Member& from, const proto::Outcome& failure, absl::Time now,
                 SchedulerEffects& effects);
  bool OnNodeExited(const proto::NodeExited& exit, absl::Time now, SchedulerEffects& effects);

  // Gives up on a node's process, and has it started again if it `may_restart` and has restarts
  // left.
  void Lose(Member& node, const std::string& why, int exit_status, bool may_restart, absl::Time now,
            SchedulerEffects& effects);
  void LetLeave(Member& worker, absl::Time now, SchedulerEffects& effects);
  void CheckMembers(absl::Time now, SchedulerEffects& effects);
  void CheckProgress(absl::Time now, SchedulerEffects& effects);

  // Call it after every event.
  void Advance(absl::Time now, SchedulerEffects& effects);
  absl::Status StartWhenAllAreReady(absl::Time now, SchedulerEffects& effects);
  bool has_begun() const { return training_ && training_->has_begun(); }

  proto::Job job_;
  Roster roster_;
  JobFiles files_;
  std::optional<Survey> survey_;
  std::optional<Training> training_;
  std::optional<KeyJob> key_job_;
  std::optional<proto::Outcome> interruption_;
  std::optional<proto::Outcome> last_loss_;
  std::optional<proto::Outcome> outcome_;
  const absl::Time start_;
  absl::Time last_progress_;  // Once there is an outcome, its time.
  absl::Time last_complaint_;
  int64_t dropped_messages_ = 0;
  int refusals_ = 0;
};

}  // namespace lockstep
