#include "scheduler/training.h"

#include "absl/strings/str_format.h"
#include "job/job.h"
#include "job/run_folder.h"
#include "protocol/plan.h"
#include "scheduler/best_epoch.h"
#include "scheduler/closing.h"
#include "scheduler/opening.h"

namespace lockstep {

using proto::Control;
using Purpose = Checkpointer::Purpose;

Training::Training(Context& context, const Workload& workload, const Checkpoint& origin,
                   std::vector<std::string> notes)
    : context_(context),
      workload_(workload),
      notes_(std::move(notes)),
      servers_(context, workload, origin, NumMoments(context.job)) {
  checkpointer_.clock().Start(origin, Describe());
}

void Training::Serialize(Snapshot& snapshot) {
  snapshot(notes_, servers_, assigner_, reporter_, incidents_, checkpointer_, cursor_, budget_,
           is_saving_, owes_best_);
  snapshot.Optional(pass_, PartsOfPass(), proto::Plan());
}

void Training::RepeatLostWork() {
  checkpointer_.RepeatLostWork();
  servers_.RepeatLostWork();
}

proto::Manifest Training::Describe() const {
  return workload_.Describe(context_.job, cursor_, reporter_.tallies());
}

absl::StatusOr<bool> Training::OnMessage(const Member& from, const Control& message,
                                         const Bytes& payload) {
  if (from.role == proto::WORKER) return OnWorkerMessage(from, message);
  // All that a server sends before it has carried out the latest setup is outdated.
  return message.has_set_up() || !servers_.IsSetUp(from) || OnServerMessage(from, message, payload);
}

bool Training::OnServerMessage(const Member& server, const Control& message, const Bytes& payload) {
  if (message.has_loaded()) return servers_.OnLoaded(message.loaded());
  if (message.has_held() || message.has_fetched())
    return checkpointer_.OnMessage(server, message, payload);
  if (message.has_plan_accepted() || message.has_plan_done() || message.has_squared_norms())
    return !pass_ || pass_->OnMessage(server, message);
  for (const proto::StepReport& report : message.step_reports().steps()) {
    if (!pass_ || report.step() >= EndStep(pass_->plan()) ||
        report.sums_size() != workload_.layout.num_metrics() ||
        !reporter_.AddStep(pass_->plan().epoch(), pass_->plan().budget(), report))
      return false;
    checkpointer_.OnStep(reporter_.steps_done());
  }
  return message.has_step_reports();
}

bool Training::OnWorkerMessage(const Member& worker, const Control& message) {
  if (const proto::Shard& shard = message.shard_opened(); message.has_shard_opened())
    return assigner_.OnShardOpened(worker, shard.number(),
                                   workload_.CheckShard(context_.job, worker, shard));
  if (message.has_validation_report()) return !pass_ || pass_->OnMessage(worker, message);
  if (message.has_warning()) {
    incidents_.PassOnWarning(worker, message.warning());
  } else if (message.has_set_up()) {
    if (worker.setups_done == 1 && can_recover()) incidents_.NoteArrival(worker);
    if (pass_) pass_->OnWorkerSetUp(worker);
  }
  return message.has_warning() || message.has_set_up();
}

void Training::OnGone(const Member& node, std::optional<std::string> account) {
  const int64_t slices = node.role == proto::WORKER && pass_ ? pass_->OnWorkerGone(node) : 0;
  const bool held_model = node.role == proto::SERVER && servers_.OnGone(node);
  if (held_model) {
    pass_.reset();
    is_saving_ = owes_best_ = false;
  }
  if (!account) account = node.Description() + " exited with status 0";
  if (held_model || slices > 0) {
    incidents_.NoteLoss(*std::move(account), node, slices);
  } else {
    context_.Warn(*account, "; it had no work, so none is lost");
  }
}

absl::Status Training::OnDisk(const DiskResult& result) {
  if (const auto* read = std::get_if<BytesRead>(&result)) {
    servers_.OnRead(*read);
    return absl::OkStatus();
  }
  if (const auto* found = std::get_if<FoundCheckpoint>(&result)) {
    const int64_t step = servers_.OnOpened(*found).manifest.step();
    if (found->checkpoint.ok()) checkpointer_.clock().NoteSaved(step);
    return absl::OkStatus();
  }
  const auto& saved = std::get<CheckpointWriter::Outcome>(result);
  const std::optional<Purpose> purpose = checkpointer_.OnSaved(saved);
  if (purpose == Purpose::kStop) context_.End(*context_.interruption);
  if (purpose != Purpose::kResult && purpose != Purpose::kBest) return absl::OkStatus();
  if (!saved.model.ok()) return Failure(saved.model.message());
  owes_best_ = false;
  if (purpose == Purpose::kBest) {
    reporter_.NoteBestWritten(saved.manifest.tallies().best());
    return absl::OkStatus();
  }
  LogBest(saved.lacks_best);
  LogClosing(context_);
  context_.End(0, Count(reporter_.steps_done(), "update"), " in ", DurationText(context_.Elapsed()),
               "; the model is in ", ModelPath(context_.job.out()));
  return absl::OkStatus();
}

absl::Status Training::Advance() {
  RETURN_IF_ERROR(AdvanceServers());
  if (!servers_.is_ready()) {
    if (context_.interruption && !checkpointer_.is_writing()) context_.End(*context_.interruption);
    return absl::OkStatus();
  }
  while (!is_saving_ && !owes_best_) {
    if (!pass_) {
      BeginWhatIsNext();
      continue;
    }
    RETURN_IF_ERROR(pass_->Advance());
    if (pass_->state() != Pass::State::kOver) break;
    pass_.reset();
    cursor_.set_pass(cursor_.pass() + 1);
    cursor_.set_first_step(reporter_.steps_done());
  }
  checkpointer_.Fetch();
  const int64_t step = reporter_.steps_done();
  if (is_saving_ || owes_best_) {
    checkpointer_.Save(step, is_saving_ ? Purpose::kResult : Purpose::kBest);
  } else {
    checkpointer_.Tend(step, pass_ && !pass_->plan().validation() && step < EndStep(pass_->plan()));
  }
  return absl::OkStatus();
}

absl::Status Training::AdvanceServers() {
  if (!servers_.is_formed() && !checkpointer_.is_writing()) {
    ASSIGN_OR_RETURN(const std::optional<proto::Manifest> manifest, servers_.Form(incidents_));
    if (!manifest) return absl::OkStatus();
    incidents_.NoteRollback(reporter_.steps_done(), manifest->step(),
                            std::ssize(servers_.servers()));
    reporter_.Restore(*manifest);
    checkpointer_.Reset(manifest->step());
    cursor_ = manifest->course();
  }
  const bool had_begun = servers_.has_been_ready();
  if (servers_.is_formed()) servers_.Advance();
  if (had_begun || !servers_.is_ready()) return absl::OkStatus();
  LogNodes(context_, proto::Ready::NATIVE);
  passes_.LogOpening();
  context_.Log("Results go to ", context_.job.out());
  for (const std::string& note : notes_) context_.Log(note);
  return absl::OkStatus();
}

bool Training::IsOver() const {
  // A job that has resumed with less patience first ends the epoch that it is in.
  const bool is_between_epochs =
      cursor_.pass() == 0 && cursor_.first_step() == reporter_.steps_done();
  return cursor_.epoch() >= context_.job.num_epochs() ||
         (is_between_epochs && IsOutOfPatience(context_.job, reporter_.tallies(), cursor_.epoch()));
}

void Training::LogBest(bool lacks_file) {
  const proto::Job& job = context_.job;
  const proto::Best& best = reporter_.tallies().best();
  if (!reporter_.tallies().has_best()) return;
  if (cursor_.epoch() < job.num_epochs())
    context_.Log("Stopped early, after ", Count(cursor_.epoch() - 1 - best.epoch(), "epoch"),
                 " without a better ", job.keep_best(), " (--patience)");
  const std::string line = absl::StrFormat("best %s, %f, is that of epoch %d", job.keep_best(),
                                           best.value(), best.epoch());
  if (lacks_file) {
    context_.Warn("the ", line, ", but ", BestPath(job.out()),
                  " has since been removed or replaced");
  } else {
    context_.Log("The ", line, "; its model is in ", BestPath(job.out()));
  }
}

void Training::BeginWhatIsNext() {
  is_saving_ = IsOver();
  if (is_saving_) return;
  if (const std::optional<proto::Plan> plan = passes_.PlanAt(cursor_)) {
    if (!plan->validation()) budget_ = plan->budget();
    pass_.emplace(PartsOfPass(), *plan);
    return;
  }
  reporter_.EndEpoch(cursor_.epoch());
  cursor_.set_epoch(cursor_.epoch() + 1);
  cursor_.set_pass(0);
  if (IsOver()) return;
  owes_best_ = IsAtBest(reporter_.tallies());
  if (!owes_best_) checkpointer_.OnEpochEnd(reporter_.steps_done());
}

void Training::AddToStatus(proto::JobStatus& status) const {
  const bool recovers =
      !servers_.is_ready() || (pass_ && pass_->state() == Pass::State::kAssigning);
  status.set_state(NameOf(!can_recover()                        ? JobState::kStarting
                          : recovers                            ? JobState::kRecovering
                          : pass_ && pass_->plan().validation() ? JobState::kValidating
                          : is_saving_                          ? JobState::kSaving
                                                                : JobState::kTraining));
  status.set_epoch(std::max(0, std::min(cursor_.epoch(), context_.job.num_epochs() - 1)));
  status.set_total_steps(budget_ * context_.job.num_epochs());
  checkpointer_.clock().AddToStatus(status);
  reporter_.AddToStatus(status);
}

}  // namespace lockstep
