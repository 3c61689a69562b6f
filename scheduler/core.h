#pragma once

#include <optional>
#include <string>

#include "scheduler/effects.h"
#include "scheduler/roster.h"
#include "scheduler/survey.h"
#include "scheduler/training.h"

namespace lockstep {

// The scheduler's decisions: who belongs to the job, when it starts, and how it ends. It takes an
// event and the time, and says what to do; it has no socket, file, thread or clock. A message that
// makes no sense is counted and changes nothing.
class SchedulerCore {
 public:
  // The content of the files that the job names and that only the scheduler's host needs to have.
  struct Files {
    StoredTensors starting_weights;
    std::optional<std::string> model_text;
  };

  // `job` has been through FitToWorkers.
  SchedulerCore(proto::Job job, int num_workers, int num_servers, Files files, absl::Time now);
  SchedulerCore(const SchedulerCore&) = delete;

  void OnMessage(const std::string& peer, const proto::Control& message, const Bytes& payload,
                 absl::Time now, SchedulerEffects& effects);
  void OnPeerGone(const std::string& peer, absl::Time now, SchedulerEffects& effects);

  // Sends heartbeats and enforces deadlines. Call it once in each HeartbeatInterval.
  void OnTick(absl::Time now, SchedulerEffects& effects);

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
  bool OnNodeExited(const proto::NodeExited& exit, absl::Time now, SchedulerEffects& effects);
  absl::Status SetUpWhenAllAreReady(SchedulerEffects& effects);
  void TrainWhenAllAreSetUp(SchedulerEffects& effects);
  absl::Status CheckDeadlines(absl::Time now) const;

  proto::Job job_;
  Roster roster_;
  Files files_;
  std::vector<std::string> notes_on_weights_;
  std::optional<Survey> survey_;
  std::optional<Training> training_;
  std::optional<proto::Outcome> outcome_;

  const absl::Time start_;
  absl::Time last_progress_;  // Once there is an outcome, its time.
  int64_t dropped_messages_ = 0;
  int refusals_ = 0;
};

}  // namespace lockstep
