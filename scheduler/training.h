#pragma once

#include <optional>
#include <vector>

#include "scheduler/effects.h"
#include "scheduler/reporter.h"
#include "scheduler/roster.h"
#include "scheduler/straggler.h"
#include "scheduler/survey.h"
#include "scheduler/transfer.h"

namespace lockstep {

// The course of a job whose nodes are all set up: load the servers, run each epoch's plan and its
// validation, and fetch the model.
//
// Servers get a plan before workers do, so no push can outrun it. The next plan is issued only
// after validation, which pins the weights that validation sees.
class Training {
 public:
  // All three references must outlive it.
  Training(const proto::Job& job, const Survey& survey, Roster& roster,
           StoredTensors starting_weights, SchedulerEffects& effects);

  // False for a message that does not fit the moment or its sender. An error ends the job.
  absl::StatusOr<bool> OnMessage(Member& from, const proto::Control& message, const Bytes& payload,
                                 SchedulerEffects& effects);

  void AddToStatus(proto::JobStatus& status) const;

 private:
  enum class Phase : uint8_t { kLoading, kPlanning, kTraining, kValidating, kFetching, kDone };

  bool Take(Member& from, const proto::Control& message, const Bytes& payload,
            SchedulerEffects& effects);
  bool TakeSteps(const proto::StepReports& reports, SchedulerEffects& effects);
  bool TakeNorms(const Member& server, const proto::SquaredNorms& norms, SchedulerEffects& effects);
  bool TakeAnswer(Member& server, int epoch);
  absl::Status Advance(SchedulerEffects& effects);
  void AskAllServers();
  void StartEpoch(int epoch, SchedulerEffects& effects);
  absl::Status EndEpoch(SchedulerEffects& effects);
  void MoveChunks(SchedulerEffects& effects);
  void SendToWorkers(const proto::Plan& plan, SchedulerEffects& effects) const;
  const Member& ServerOf(int chunk) const;

  const proto::Job& job_;
  const Survey& survey_;
  Roster& roster_;
  StoredTensors starting_weights_;
  Reporter reporter_;
  StragglerWatch stragglers_;

  Phase phase_ = Phase::kLoading;
  proto::Plan plan_;
  int64_t answers_owed_ = 0;
  ChunkWindow window_;
  std::optional<ModelAssembler> model_;
  int64_t clip_step_ = 0;
  std::map<int, double> squared_norms_;  // By chunk, the order in which they add up.
};

}  // namespace lockstep
