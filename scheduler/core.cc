#include "scheduler/core.h"

#include <algorithm>

#include "job/job.h"
#include "job/run_folder.h"
#include "scheduler/closing.h"

namespace lockstep {
namespace {

using proto::Control;
using State = Member::State;

constexpr int kMaxRefusalsLogged = 20;
constexpr absl::Duration kTimeToLeave = absl::Seconds(1);

bool IsPlausible(const proto::Ready& ready, const std::vector<int>& shards) {
  const auto is_count = [](int64_t samples) { return samples >= 0 && samples < int64_t{1} << 40; };
  if (ready.kind() != proto::Ready::NATIVE)
    return ready.shards().empty() && proto::Ready::Kind_IsValid(ready.kind());
  return std::ranges::equal(ready.shards(), shards, {}, &proto::Shard::number) &&
         std::ranges::all_of(ready.shards(), [&](const proto::Shard& shard) {
           return is_count(shard.train_samples()) && is_count(shard.val_samples());
         });
}

bool TakeStartingValues(const proto::StartingValues& run, const Bytes& payload, Member& worker) {
  if (worker.role != proto::WORKER || worker.rank != 0 || worker.ready) return false;
  std::vector<float>& values = worker.starting_values[run.tensor()];
  if (run.first() != std::ssize(values)) return false;
  values.insert(values.end(), payload.floats().begin(), payload.floats().end());
  return true;
}

}  // namespace

SchedulerCore::SchedulerCore(proto::Job job, int num_workers, int num_servers, JobFiles files,
                             absl::Time now)
    : job_(std::move(job)),
      roster_(num_workers, num_servers, now),
      files_(std::move(files)),
      start_(now),
      last_progress_(now),
      last_complaint_(absl::InfinitePast()) {}

void SchedulerCore::OnMessage(const std::string& peer, const Control& message, const Bytes& payload,
                              absl::Time now, SchedulerEffects& effects) {
  Member* from = roster_.Find(peer);
  if (from == nullptr) {
    Admit(peer, message, now, effects);
    return;
  }
  from->last_heard = now;
  if (const proto::Heartbeat& progress = message.heartbeat(); message.has_heartbeat()) {
    if (!outcome_ && progress.samples() != from->progress.samples()) last_progress_ = now;
    if (progress.has_spans())
      effects.spans.push_back({from->Name(), from->incarnation, progress.spans()});
    Roster::NoteProgress(*from, progress, now);
    return;
  }
  if (outcome_) return;
  const absl::StatusOr<bool> understood = Handle(*from, message, payload, now, effects);
  if (!understood.ok()) {
    Stop(ExitStatusFor(understood.status()), std::string(understood.status().message()), now,
         effects);
  } else if (*understood) {
    last_progress_ = now;
    Advance(now, effects);
  } else {
    ++dropped_messages_;
  }
}

void SchedulerCore::Admit(const std::string& peer, const Control& message, absl::Time now,
                          SchedulerEffects& effects) {
  const proto::Register& registration = message.registration();
  absl::StatusOr<Member*> member =
      Failure("the job has ended: ", outcome_ ? outcome_->reason() : "");
  if (message.has_protocol_version() && message.protocol_version() != kProtocolVersion) {
    member = BadInput("it speaks protocol version ", message.protocol_version(),
                      " and the scheduler speaks version ", kProtocolVersion,
                      "; run the same Lockstep on every host");
  } else if (!message.has_registration() || !message.has_protocol_version()) {
    ++dropped_messages_;
    effects.dismissed.push_back(peer);
    return;
  } else if (const absl::Status agrees = CheckAgrees(registration.job(), job_); !agrees.ok()) {
    member = agrees;
  } else if (registration.has_new_workers() && !has_begun()) {
    member = Failure(key_job_ ? "a job that pushes and pulls keys takes no further workers"
                              : "the job has not begun to train; join once it has");
  } else if (!outcome_) {
    member = roster_.Admit(peer, registration, now);
  }
  if (!member.ok()) {
    const std::string& host = registration.host_name();
    const std::string reason =
        absl::StrCat("refused a node", host.empty() ? "" : " on " + host.substr(0, 255), ": ",
                     member.status().message());
    const bool is_too_late = outcome_ && outcome_->exit_status() == 0;
    *effects.Send(peer).mutable_stop() =
        is_too_late ? *outcome_
                    : OutcomeWith(ExitStatusFor(member.status()), "the scheduler " + reason);
    effects.dismissed.push_back(peer);
    if (!outcome_ && ++refusals_ <= kMaxRefusalsLogged) effects.Warn(reason);
    return;
  }
  last_progress_ = now;
  proto::Welcome& welcome = *effects.Send(peer).mutable_welcome();
  welcome.set_rank(registration.has_new_workers()
                       ? static_cast<int>(roster_.workers().size()) - registration.new_workers()
                       : (*member)->rank);
  welcome.set_num_workers(roster_.first_workers());
  welcome.set_incarnation((*member)->incarnation);
  *welcome.mutable_job() = job_;
  if (files_.model_text) welcome.set_model_text(*files_.model_text);
  for (const int shard : HomeShards(welcome.rank(), roster_.first_workers(), job_.num_shards()))
    welcome.add_shards(shard);
  welcome.set_wants_weights(welcome.rank() == 0 && !survey_ && !files_.has_weights());
}

absl::StatusOr<bool> SchedulerCore::Handle(Member& from, const Control& message,
                                           const Bytes& payload, absl::Time now,
                                           SchedulerEffects& effects) {
  switch (message.body_case()) {
    case Control::kFailure:
      OnFailure(from, message.failure(), now, effects);
      return true;
    case Control::kInterrupt:
      if (from.role == proto::LAUNCHER)
        Interrupt(FailedStatus(message.interrupt().exit_status()), message.interrupt().reason(),
                  now, effects);
      return from.role == proto::LAUNCHER;
    case Control::kNodeExited:
      return from.role == proto::LAUNCHER && OnNodeExited(message.node_exited(), now, effects);
    case Control::kListening:
      if (from.role != proto::SERVER || from.address) return false;
      from.address = message.listening();
      return true;
    case Control::kStartingValues:
      return TakeStartingValues(message.starting_values(), payload, from);
    case Control::kReady:
      return from.role == proto::WORKER && !from.ready &&
             OnReady(from, message.ready(), now, effects);
    case Control::kLeaving:
      if (from.role == proto::WORKER) LetLeave(from, now, effects);
      return from.role == proto::WORKER;
    default:
      if (key_job_) return key_job_->OnMessage(from, message, effects);
      return training_ ? training_->OnMessage(from, message, payload, now, effects) : false;
  }
}

bool SchedulerCore::OnReady(Member& worker, const proto::Ready& ready, absl::Time now,
                            SchedulerEffects& effects) {
  if (!IsPlausible(ready, HomeShards(worker.rank, roster_.first_workers(), job_.num_shards())))
    return false;
  worker.ready = ready;
  if (const absl::Status fits = survey_ ? survey_->CheckWorker(job_, worker) : absl::OkStatus();
      !fits.ok())
    Lose(worker, std::string(fits.message()), kExitBadInput, /*may_restart=*/false, now, effects);
  return true;
}

void SchedulerCore::OnTick(absl::Time now, SchedulerEffects& effects) {
  for (const Member& member : roster_.all()) {
    if (member.is_present()) effects.Send(member.peer).mutable_heartbeat();
  }
  if (!outcome_) CheckMembers(now, effects);
  if (!outcome_) CheckProgress(now, effects);
  Advance(now, effects);
}

void SchedulerCore::OnSaved(const CheckpointWriter::Outcome& outcome, absl::Time now,
                            SchedulerEffects& effects) {
  if (outcome_) return;
  last_progress_ = now;
  if (const absl::Status status = training_->OnSaved(outcome, now, effects); !status.ok())
    Stop(kExitFailed, std::string(status.message()), now, effects);
  Advance(now, effects);
}

void SchedulerCore::OnOpened(FoundCheckpoint found, absl::Time now, SchedulerEffects& effects) {
  training_->OnOpened(std::move(found), effects);
  Advance(now, effects);
}

absl::Status SchedulerCore::StartWhenAllAreReady(absl::Time now, SchedulerEffects& effects) {
  const auto is_ready = [](const Member& node) {
    return node.state == State::kLeft || (node.is_present() && (node.ready || node.address));
  };
  const auto first = std::ranges::find_if(roster_.workers(), &Member::is_present);
  if (training_ || key_job_ || first == roster_.workers().end() ||
      !std::ranges::all_of(roster_.nodes(), is_ready))
    return absl::OkStatus();
  if (first->ready->kind() == proto::Ready::KEYS) {
    for (const Member& worker : roster_.workers()) {
      if (worker.is_present() && (worker.ready->kind() != proto::Ready::KEYS ||
                                  worker.ready->job().kv_store() != first->ready->job().kv_store()))
        return BadInput(first->Description(), " and ", worker.Description(),
                        " have created different kinds of store");
    }
    RETURN_IF_ERROR(AdoptFlags(first->ready->job(), job_));
    key_job_.emplace(job_, roster_, effects);
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(
      Start start,
      Start::Of(roster_, std::exchange(files_, {.model_text = files_.model_text}), job_));
  survey_ = std::move(start.survey);
  training_.emplace(job_, *survey_, roster_, std::move(start.origin), std::move(start.notes), now,
                    effects);
  return absl::OkStatus();
}

void SchedulerCore::Advance(absl::Time now, SchedulerEffects& effects) {
  if (outcome_) return;
  absl::Status status = StartWhenAllAreReady(now, effects);
  if (status.ok() && training_) status = training_->Advance(now, effects);
  if (!status.ok()) {
    const bool follows_loss = last_loss_ && status.message().starts_with("no ");
    if (follows_loss && interruption_)
      Stop(interruption_->exit_status(), interruption_->reason(), now, effects);
    Stop(follows_loss ? last_loss_->exit_status() : ExitStatusFor(status),
         absl::StrCat(follows_loss ? last_loss_->reason() + ", and " : "", status.message()), now,
         effects);
  } else if (training_ && training_->is_finished()) {
    LogClosing(job_, roster_, effects);
    Stop(0,
         absl::StrCat(Count(Status(now).step(), "update"), " in ", DurationText(now - start_),
                      "; the model is in ", ModelPath(job_.out())),
         now, effects);
  } else if (training_ && training_->is_stopped()) {
    Stop(interruption_->exit_status(), interruption_->reason(), now, effects);
  } else if (!training_ && std::ranges::none_of(roster_.workers(), &Member::is_live) &&
             std::ranges::all_of(roster_.servers(), &Member::is_present)) {
    // A user's program need not use the servers at all. But they must be there to be told.
    if (key_job_) LogClosing(job_, roster_, effects);
    Stop(0, key_job_ ? "every worker has left" : "every worker's program has exited with status 0",
         now, effects);
  }
}

void SchedulerCore::Interrupt(int exit_status, const std::string& reason, absl::Time now,
                              SchedulerEffects& effects) {
  if (outcome_ || interruption_ || !has_begun()) {
    Stop(exit_status, reason, now, effects);
    return;
  }
  effects.Log("Writing a checkpoint before stopping; a second signal stops at once");
  interruption_ = OutcomeWith(exit_status, reason);
  last_progress_ = now;
  training_->Interrupt();
  Advance(now, effects);
}

void SchedulerCore::Stop(int exit_status, const std::string& reason, absl::Time now,
                         SchedulerEffects& effects) {
  if (outcome_) return;
  outcome_ = OutcomeWith(exit_status, reason);
  last_progress_ = now;
  for (const Member& member : roster_.all()) {
    if (member.is_present()) *effects.Send(member.peer).mutable_stop() = *outcome_;
  }
  if (training_) training_->FlushLog(effects);
  if (exit_status == 0) {
    effects.Log("Finished: ", reason);
    return;
  }
  if (const proto::JobStatus status = Status(now); has_begun() && status.has_checkpoint_step())
    effects.Log("The last checkpoint is that of step ", status.checkpoint_step(), "; ",
                ShellQuoted("--out=" + job_.out()), " --resume goes on from there");
  effects.lines.push_back({SchedulerEffects::Severity::kError, "error: " + reason});
}

bool SchedulerCore::CanExit(absl::Time now) const {
  return outcome_ && (now - last_progress_ > kTimeToLeave ||
                      std::ranges::none_of(roster_.nodes(), &Member::is_present));
}

proto::JobStatus SchedulerCore::Status(absl::Time now) const {
  proto::JobStatus status;
  status.set_state(key_job_ ? "serving keys" : "starting");
  status.set_num_epochs(job_.num_epochs());
  if (training_) training_->AddToStatus(status);
  if (outcome_) {
    status.set_state(outcome_->exit_status() == 0 ? "finished" : "failed");
    *status.mutable_outcome() = *outcome_;
  }
  proto::JobStatus::Node& scheduler = *status.add_nodes();
  scheduler.set_name("scheduler");
  scheduler.set_state(status.state());
  scheduler.set_step(status.step());
  scheduler.set_dropped_messages(dropped_messages_);
  roster_.AddToStatus(now, status);
  return status;
}

}  // namespace lockstep
