#include "scheduler/core.h"

#include <algorithm>

#include "base/text.h"
#include "job/job.h"
#include "kvstore/plan.h"
#include "kvstore/starting_weights.h"
#include "scheduler/opening.h"

namespace lockstep {
namespace {

using proto::Control;

constexpr uint32_t kFirstIncarnation = 1;
constexpr int kMaxRefusalsLogged = 20;
constexpr absl::Duration kTimeToLeave = absl::Seconds(1);

int FailedStatus(int exit_status) {
  return exit_status > 0 && exit_status < 256 ? exit_status : kExitFailed;
}

bool IsPlausible(const proto::Ready& ready) {
  const auto is_count = [](int64_t samples) { return samples >= 0 && samples < int64_t{1} << 40; };
  return is_count(ready.train_samples()) && is_count(ready.val_samples());
}

}  // namespace

SchedulerCore::SchedulerCore(proto::Job job, int num_workers, int num_servers, Files files,
                             absl::Time now)
    : job_(std::move(job)),
      roster_(num_workers, num_servers),
      files_(std::move(files)),
      start_(now),
      last_progress_(now) {}

void SchedulerCore::OnMessage(const std::string& peer, const Control& message, const Bytes& payload,
                              absl::Time now, SchedulerEffects& effects) {
  Member* from = roster_.Find(peer);
  if (from == nullptr) {
    Admit(peer, message, now, effects);
    return;
  }
  from->last_heard = now;
  if (message.has_heartbeat()) {
    if (!outcome_ && message.heartbeat().samples() != from->progress.samples())
      last_progress_ = now;
    Roster::NoteProgress(*from, message.heartbeat(), now);
    return;
  }
  if (outcome_) return;
  const absl::StatusOr<bool> understood = Handle(*from, message, payload, now, effects);
  if (!understood.ok()) {
    Stop(ExitStatusFor(understood.status()), std::string(understood.status().message()), now,
         effects);
  } else if (*understood) {
    last_progress_ = now;
  } else {
    ++dropped_messages_;
  }
}

void SchedulerCore::Admit(const std::string& peer, const Control& message, absl::Time now,
                          SchedulerEffects& effects) {
  absl::StatusOr<Member*> member =
      Failure("the job has ended: ", outcome_ ? outcome_->reason() : "");
  if (message.has_protocol_version() && message.protocol_version() != kProtocolVersion) {
    member = BadInput("it speaks protocol version ", message.protocol_version(),
                      " and the scheduler speaks version ", kProtocolVersion,
                      "; run the same Lockstep on every host");
  } else if (!message.has_registration() || !message.has_protocol_version()) {
    ++dropped_messages_;
    return;
  } else if (const absl::Status agrees = CheckAgrees(message.registration().job(), job_);
             !agrees.ok()) {
    member = agrees;
  } else if (!outcome_) {
    member = roster_.Admit(peer, message.registration(), now);
  }
  if (!member.ok()) {
    const std::string& host = message.registration().host_name();
    const std::string reason =
        absl::StrCat("refused a node", host.empty() ? "" : " on " + host.substr(0, 255), ": ",
                     member.status().message());
    proto::Outcome& stop = *effects.Send(peer).mutable_stop();
    stop.set_exit_status(ExitStatusFor(member.status()));
    stop.set_reason("the scheduler " + reason);
    if (!outcome_ && ++refusals_ <= kMaxRefusalsLogged) effects.Warn(reason);
    return;
  }
  last_progress_ = now;
  proto::Welcome& welcome = *effects.Send(peer).mutable_welcome();
  welcome.set_rank((*member)->rank);
  welcome.set_num_workers(static_cast<int>(roster_.workers().size()));
  welcome.set_incarnation(kFirstIncarnation);
  *welcome.mutable_job() = job_;
  if (files_.model_text) welcome.set_model_text(*files_.model_text);
}

absl::StatusOr<bool> SchedulerCore::Handle(Member& from, const Control& message,
                                           const Bytes& payload, absl::Time now,
                                           SchedulerEffects& effects) {
  switch (message.body_case()) {
    case Control::kFailure:
      Stop(FailedStatus(message.failure().exit_status()),
           from.role == proto::LAUNCHER
               ? message.failure().reason()
               : absl::StrCat(from.Description(), ": ", message.failure().reason()),
           now, effects);
      return true;
    case Control::kNodeExited:
      return from.role == proto::LAUNCHER && OnNodeExited(message.node_exited(), now, effects);
    case Control::kListening:
      if (from.role != proto::SERVER || from.address) return false;
      from.address = message.listening();
      RETURN_IF_ERROR(SetUpWhenAllAreReady(effects));
      return true;
    case Control::kReady:
      if (from.role != proto::WORKER || from.ready || !IsPlausible(message.ready())) return false;
      from.ready = message.ready();
      RETURN_IF_ERROR(SetUpWhenAllAreReady(effects));
      return true;
    case Control::kSetUp:
      if (!survey_ || from.role == proto::LAUNCHER || from.set_up) return false;
      from.set_up = message.set_up();
      TrainWhenAllAreSetUp(effects);
      return true;
    default:
      return training_ ? training_->OnMessage(from, message, payload, effects) : false;
  }
}

bool SchedulerCore::OnNodeExited(const proto::NodeExited& exit, absl::Time now,
                                 SchedulerEffects& effects) {
  Member* member = roster_.Find(exit.role(), exit.rank());
  if (member == nullptr) return false;
  member->left = true;
  member->registration.set_host_name(exit.host_name());
  // A user's program need not use the servers at all.
  const bool none_trains = std::ranges::none_of(roster_.workers(), &Member::registered);
  if (member->role != proto::WORKER || exit.outcome().exit_status() != 0 || !none_trains) {
    Stop(FailedStatus(exit.outcome().exit_status()),
         absl::StrCat(member->Description(), " ", exit.outcome().reason()), now, effects);
  }
  return true;
}

absl::Status SchedulerCore::SetUpWhenAllAreReady(SchedulerEffects& effects) {
  if (!std::ranges::all_of(roster_.nodes(),
                           [](const Member& node) { return node.ready || node.address; }))
    return absl::OkStatus();
  ASSIGN_OR_RETURN(survey_, Survey::Of(job_, roster_.workers()));
  RETURN_IF_ERROR(CheckPlan(
      TrainingPlan(job_, 1, survey_->train_shards, std::max(0, job_.num_epochs() - 1)), 1));
  if (!job_.init_from().empty()) {
    ASSIGN_OR_RETURN(
        notes_on_weights_,
        InContext(job_.init_from(), FitWeights(survey_->layout.tensors(), job_.num_classes() > 0,
                                               files_.starting_weights)));
  }
  if (job_.threads() == 0) job_.set_threads(roster_.ThreadsPerWorker());
  const std::vector<std::vector<int>> gpus = roster_.GpusOfWorkers(job_);
  if (!WasGiven(job_, "slices")) {
    int64_t devices = 0;
    for (const std::vector<int>& own : gpus) devices += std::max<int64_t>(1, std::ssize(own));
    job_.set_slices(static_cast<int>(std::min<int64_t>(devices, kMaxSlices)));
  }
  proto::Setup setup;
  *setup.mutable_job() = job_;
  *setup.mutable_fields() = survey_->model.fields();
  *setup.mutable_tensors() = survey_->model.tensors();
  for (const Member& server : roster_.servers()) *setup.add_servers() = *server.address;
  setup.mutable_worker_incarnations()->Resize(static_cast<int>(roster_.workers().size()),
                                              kFirstIncarnation);
  for (const Member& node : roster_.nodes()) {
    proto::Setup& own = *effects.Send(node.peer).mutable_setup() = setup;
    if (node.role == proto::WORKER)
      own.mutable_gpus()->Assign(gpus[node.rank].begin(), gpus[node.rank].end());
  }
  return absl::OkStatus();
}

void SchedulerCore::TrainWhenAllAreSetUp(SchedulerEffects& effects) {
  if (!std::ranges::all_of(roster_.nodes(),
                           [](const Member& node) { return node.set_up.has_value(); }))
    return;
  LogOpening(
      job_, roster_, *survey_,
      TrainingPlan(job_, static_cast<int>(roster_.workers().size()), survey_->train_shards, 0),
      effects);
  for (const std::string& note : notes_on_weights_) effects.Log(note);
  training_.emplace(job_, *survey_, roster_, std::move(files_.starting_weights), effects);
}

void SchedulerCore::OnPeerGone(const std::string& peer, absl::Time now, SchedulerEffects& effects) {
  Member* member = roster_.Find(peer);
  if (member == nullptr) return;
  member->left = true;
  Stop(kExitFailed, member->Description() + " was lost: its connection closed", now, effects);
}

absl::Status SchedulerCore::CheckDeadlines(absl::Time now) const {
  std::vector<std::string> silent;
  std::vector<std::string> absent;
  for (const Member& member : roster_.all()) {
    if (member.registered() && now - member.last_heard > NodeTimeout(job_))
      silent.push_back(member.Description());
    if (!member.registered() && member.role != proto::LAUNCHER && now - start_ > StartTimeout(job_))
      absent.push_back(member.Description());
  }
  if (!silent.empty()) {
    return Failure(ListOfNames(silent), silent.size() == 1 ? " was" : " were", " lost: silent for ",
                   DurationText(NodeTimeout(job_)), " (--node_timeout)");
  }
  if (!absent.empty())
    return Failure(ListOfNames(absent), " did not register within ",
                   DurationText(StartTimeout(job_)), " (--start_timeout)");
  if (const absl::Duration limit = absl::Seconds(job_.step_timeout());
      now - last_progress_ > limit) {
    return Failure("the job has made no progress for ", DurationText(limit),
                   " (--step_timeout); it waits for ", roster_.Laggards());
  }
  return absl::OkStatus();
}

void SchedulerCore::OnTick(absl::Time now, SchedulerEffects& effects) {
  for (const Member& member : roster_.all()) {
    if (member.registered() && !member.left) effects.Send(member.peer).mutable_heartbeat();
  }
  // A server that is still starting must first be there to be told.
  if (std::ranges::all_of(roster_.workers(), &Member::left) &&
      std::ranges::all_of(roster_.servers(), &Member::registered)) {
    Stop(0, "every worker's program has exited with status 0", now, effects);
  }
  if (const absl::Status status = CheckDeadlines(now); !status.ok())
    Stop(kExitFailed, std::string(status.message()), now, effects);
}

void SchedulerCore::Stop(int exit_status, const std::string& reason, absl::Time now,
                         SchedulerEffects& effects) {
  if (outcome_) return;
  outcome_.emplace();
  outcome_->set_exit_status(exit_status);
  outcome_->set_reason(reason);
  last_progress_ = now;
  for (const Member& member : roster_.all()) {
    if (member.registered() && !member.left) *effects.Send(member.peer).mutable_stop() = *outcome_;
  }
  if (exit_status == 0) {
    effects.Log("Finished: ", reason);
  } else {
    effects.lines.push_back({SchedulerEffects::Severity::kError, "error: " + reason});
  }
}

bool SchedulerCore::CanExit(absl::Time now) const {
  const auto is_gone = [](const Member& node) { return node.left || !node.registered(); };
  return outcome_ &&
         (now - last_progress_ > kTimeToLeave || std::ranges::all_of(roster_.nodes(), is_gone));
}

proto::JobStatus SchedulerCore::Status(absl::Time now) const {
  proto::JobStatus status;
  status.set_state("starting");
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
