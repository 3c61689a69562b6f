#include "scheduler/training.h"

#include <cmath>

#include "absl/strings/str_format.h"
#include "kvstore/plan.h"
#include "kvstore/starting_weights.h"

namespace lockstep {

using proto::Control;

Training::Training(const proto::Job& job, const Survey& survey, Roster& roster,
                   StoredTensors starting_weights, SchedulerEffects& effects)
    : job_(job),
      survey_(survey),
      roster_(roster),
      starting_weights_(std::move(starting_weights)),
      reporter_(job, survey.layout),
      plan_(TrainingPlan(job, static_cast<int>(roster.workers().size()), survey.train_shards, 0)),
      window_(survey.layout.num_chunks()) {
  MoveChunks(effects);
}

absl::StatusOr<bool> Training::OnMessage(Member& from, const Control& message, const Bytes& payload,
                                         SchedulerEffects& effects) {
  if (!Take(from, message, payload, effects)) return false;
  RETURN_IF_ERROR(Advance(effects));
  return true;
}

bool Training::Take(Member& from, const Control& message, const Bytes& payload,
                    SchedulerEffects& effects) {
  if (from.role == proto::WORKER) {
    return phase_ == Phase::kValidating && message.has_validation_report() &&
           reporter_.AddValidation(plan_, message.validation_report());
  }
  if (from.role != proto::SERVER) return false;
  switch (message.body_case()) {
    case Control::kChunkLoaded:
      return phase_ == Phase::kLoading && window_.Finish(message.chunk_loaded());
    case Control::kEpochAccepted:
      return phase_ == Phase::kPlanning && TakeAnswer(from, message.epoch_accepted());
    case Control::kStepReports:
      return phase_ == Phase::kTraining && TakeSteps(message.step_reports(), effects);
    case Control::kSquaredNorms:
      return phase_ == Phase::kTraining && TakeNorms(from, message.squared_norms(), effects);
    case Control::kEpochDone:
      return phase_ == Phase::kTraining && TakeAnswer(from, message.epoch_done());
    case Control::kChunkFetched: {
      const int chunk = message.chunk_fetched();
      if (phase_ != Phase::kFetching || !survey_.layout.IsChunk(chunk) ||
          payload.size() != survey_.layout.ChunkBytes(chunk) || !window_.Finish(chunk)) {
        return false;
      }
      model_->Add(chunk, payload.floats());
      return true;
    }
    default:
      return false;
  }
}

bool Training::TakeSteps(const proto::StepReports& reports, SchedulerEffects& effects) {
  for (const proto::StepReport& report : reports.steps()) {
    const bool names_a_worker = roster_.Find(proto::WORKER, report.last_worker()) != nullptr;
    if (!names_a_worker || !reporter_.AddStep(plan_, report, effects)) return false;
    if (const auto finding = stragglers_.Add(report)) {
      const Member& worker = roster_.workers()[finding->worker];
      effects.Warn(absl::StrFormat(
          "%s is a straggler: it held up %d of the last %d steps, which took %.0f%% of the time; "
          "so far "
          "it has spent %.1f s on data and %.1f s computing",
          worker.Description(), finding->steps_last, finding->steps, 100 * finding->time_share,
          worker.progress.data_seconds(), worker.progress.compute_seconds()));
    }
  }
  return true;
}

bool Training::TakeNorms(const Member& server, const proto::SquaredNorms& norms,
                         SchedulerEffects& effects) {
  const std::vector<int> chunks =
      survey_.layout.ChunksOf(server.rank, static_cast<int>(roster_.servers().size()));
  if (norms.step() != clip_step_ || norms.norms_size() != std::ssize(chunks)) return false;
  for (int i = 0; i < norms.norms_size(); ++i) squared_norms_[chunks[i]] = norms.norms(i);
  if (std::ssize(squared_norms_) < survey_.layout.num_chunks()) return true;
  double total = 0;
  for (const auto& [chunk, norm] : std::exchange(squared_norms_, {})) total += norm;
  proto::ClipScale clip;
  clip.set_step(clip_step_++);
  clip.set_scale(static_cast<float>(
      std::min(1.0, job_.clip_norm() / (std::sqrt(total) + 1e-6))));  // As PyTorch does.
  for (const Member& each : roster_.servers()) {
    if (each.rank < survey_.layout.num_chunks())
      *effects.Send(each.peer).mutable_clip_scale() = clip;
  }
  return true;
}

bool Training::TakeAnswer(Member& server, int epoch) {
  if (epoch != plan_.epoch() || !server.owes_answer) return false;
  server.owes_answer = false;
  --answers_owed_;
  return true;
}

// A small model leaves some servers without a chunk. They get no plans.
void Training::AskAllServers() {
  for (Member& server : roster_.servers()) {
    server.owes_answer = server.rank < survey_.layout.num_chunks();
    answers_owed_ += server.owes_answer ? 1 : 0;
  }
}

absl::Status Training::Advance(SchedulerEffects& effects) {
  MoveChunks(effects);
  if (phase_ == Phase::kLoading && window_.done()) {
    starting_weights_.clear();
    StartEpoch(0, effects);
  } else if (phase_ == Phase::kPlanning && answers_owed_ == 0) {
    phase_ = Phase::kTraining;
    AskAllServers();
    SendToWorkers(plan_, effects);
  } else if (phase_ == Phase::kTraining && answers_owed_ == 0 &&
             reporter_.steps_done() == plan_.first_step() + plan_.budget()) {
    reporter_.EndTraining(plan_, effects);
    if (survey_.val_shards.empty()) return EndEpoch(effects);
    phase_ = Phase::kValidating;
    SendToWorkers(ValidationPlan(plan_, survey_.val_shards), effects);
  } else if (phase_ == Phase::kValidating && reporter_.slices_validated() == job_.slices()) {
    return EndEpoch(effects);
  } else if (phase_ == Phase::kFetching && window_.done()) {
    phase_ = Phase::kDone;
    effects.model = std::move(*model_).Finish(reporter_.steps_done());
  }
  return absl::OkStatus();
}

void Training::StartEpoch(int epoch, SchedulerEffects& effects) {
  if (epoch == job_.num_epochs()) {
    phase_ = Phase::kFetching;
    window_ = ChunkWindow(survey_.layout.num_chunks());
    model_.emplace(survey_.layout);
    MoveChunks(effects);
    return;
  }
  phase_ = Phase::kPlanning;
  plan_ =
      TrainingPlan(job_, static_cast<int>(roster_.workers().size()), survey_.train_shards, epoch);
  AskAllServers();
  for (const Member& server : roster_.servers()) {
    if (server.owes_answer) *effects.Send(server.peer).mutable_plan() = plan_;
  }
}

absl::Status Training::EndEpoch(SchedulerEffects& effects) {
  RETURN_IF_ERROR(reporter_.EndEpoch(plan_, effects));
  StartEpoch(plan_.epoch() + 1, effects);
  return absl::OkStatus();
}

void Training::MoveChunks(SchedulerEffects& effects) {
  while (const std::optional<int> chunk = window_.Next()) {
    if (phase_ == Phase::kFetching) {
      effects.Send(ServerOf(*chunk).peer).set_fetch_chunk(*chunk);
    } else {
      const Bytes values =
          Bytes::Own(StartingChunk(survey_.layout, *chunk, job_.seed(), starting_weights_));
      effects.Send(ServerOf(*chunk).peer, values).set_load_chunk(*chunk);
    }
  }
}

void Training::SendToWorkers(const proto::Plan& plan, SchedulerEffects& effects) const {
  for (const Member& worker : roster_.workers()) *effects.Send(worker.peer).mutable_plan() = plan;
}

const Member& Training::ServerOf(int chunk) const {
  return roster_.servers()[Layout::ServerOf(chunk, static_cast<int>(roster_.servers().size()))];
}

void Training::AddToStatus(proto::JobStatus& status) const {
  if (phase_ != Phase::kLoading) {
    status.set_state(phase_ == Phase::kValidating ? "validating"
                     : phase_ >= Phase::kFetching ? "saving"
                                                  : "training");
  }
  status.set_epoch(plan_.epoch());
  status.set_total_steps(plan_.budget() * job_.num_epochs());
  reporter_.AddToStatus(status);
}

}  // namespace lockstep
