#pragma once

#include <optional>

#include "scheduler/checkpointer.h"
#include "scheduler/clipper.h"
#include "scheduler/incidents.h"
#include "scheduler/passes.h"
#include "scheduler/reporter.h"
#include "scheduler/straggler.h"

namespace lockstep {

// The course of a job that follows plans: load the servers, run each pass, save the model, and on
// the way recover from every loss.
//
// Servers get a plan before workers do, so no push can outrun it, and their answers say where
// workers start. The next plan is issued only after validation, which pins the weights that it
// sees.
class Training {
 public:
  // The three references must outlive it. `origin` is what the job starts from.
  Training(proto::Job& job, const Survey& survey, Roster& roster, Checkpoint origin,
           std::vector<std::string> notes, absl::Time now, SchedulerEffects& effects);
  Training(const Training&) = delete;

  // These only take note. Call Advance after each. An error ends the job.
  // False for a message that does not fit the moment or its sender.
  absl::StatusOr<bool> OnMessage(Member& from, const proto::Control& message, const Bytes& payload,
                                 absl::Time now, SchedulerEffects& effects);
  // `what` is empty for a program that has left by itself.
  void OnLoss(const Member& node, const std::string& what, absl::Time now,
              SchedulerEffects& effects);
  absl::Status OnSaved(const CheckpointWriter::Outcome& outcome, absl::Time now,
                       SchedulerEffects& effects);
  void OnOpened(FoundCheckpoint found, SchedulerEffects& effects);
  // Asks for a last checkpoint.
  void Interrupt() { is_interrupted_ = true; }

  absl::Status Advance(absl::Time now, SchedulerEffects& effects);

  bool has_begun() const { return has_begun_; }
  bool is_finished() const { return phase_ == Phase::kFinished; }
  // After Interrupt: there is nothing more to save.
  bool is_stopped() const { return phase_ == Phase::kStopped; }
  bool is_writing() const { return checkpointer_.is_writing(); }
  void FlushLog(SchedulerEffects& effects) { incidents_.Flush(effects); }
  void AddToStatus(proto::JobStatus& status) const;

 private:
  enum class Phase : uint8_t {
    kRegrouping,  // Until there are servers, and a checkpoint for them.
    kLoading,
    kChoosing,
    kAssigning,
    kPlanning,  // Servers have the plan.
    kTraining,
    kValidating,
    kSaving,
    kFinished,
    kStopped,
  };

  bool TakeFromServer(const Member& server, const proto::Control& message, const Bytes& payload,
                      absl::Time now, SchedulerEffects& effects);
  absl::StatusOr<bool> TakeFromWorker(Member& worker, const proto::Control& message);
  bool TakeSteps(const proto::StepReports& reports, SchedulerEffects& effects);

  absl::Status AdvancePhase(absl::Time now, SchedulerEffects& effects);
  absl::Status Regroup(absl::Time now, SchedulerEffects& effects);
  void SetUpWorkers(SchedulerEffects& effects);
  void FinishLoading(SchedulerEffects& effects);
  absl::Status Choose(absl::Time now, SchedulerEffects& effects);
  absl::Status Assign(absl::Time now, SchedulerEffects& effects);
  absl::StatusOr<std::string> Deal(proto::Plan& plan, SchedulerEffects& effects);
  void SendToWorkers(absl::Time now, SchedulerEffects& effects);
  absl::Status EndPass(SchedulerEffects& effects);
  void MoveToNextPass();
  void TendCheckpoints(absl::Time now, SchedulerEffects& effects);

  bool is_in_pass() const { return phase_ >= Phase::kAssigning && phase_ <= Phase::kValidating; }
  uint32_t setup_generation() const { return group_->setup().generation(); }
  proto::Manifest Describe() const;

  proto::Job& job_;
  const Survey& survey_;
  Roster& roster_;
  const Checkpoint origin_;
  const std::vector<std::string> notes_;  // For the end of the log's opening.
  Reporter reporter_;
  Passes passes_;
  Checkpointer checkpointer_;
  Incidents incidents_;
  StragglerWatch stragglers_;
  Clipper clipper_;

  Phase phase_ = Phase::kRegrouping;
  uint32_t generation_ = 0;           // Of setups, positions, plans and holds alike.
  std::optional<Checkpoint> source_;  // For the next group.
  bool is_opening_ = false;
  absl::Time regroup_by_;
  std::optional<ServerGroup> group_;
  proto::Plan plan_;
  int64_t budget_ = 0;  // Of the latest training pass.
  Answers accepted_;
  Answers done_;
  bool has_newcomer_ = false;
  bool is_abandoned_ = false;
  bool has_begun_ = false;
  bool is_interrupted_ = false;
};

}  // namespace lockstep
