#include "scheduler/core.h"

#include <algorithm>
#include <csignal>

#include "job/job.h"
#include "job/run_folder.h"

namespace lockstep {

using proto::Control;

SchedulerCore::SchedulerCore(proto::Job job, int num_workers, int num_servers, JobFiles files,
                             int cargo_port, absl::Time now)
    : roster_(num_workers, num_servers, now),
      context_{std::move(job), roster_, now},
      startup_(context_, programs_, losses_, std::move(files)),
      cargo_port_(cargo_port) {
  context_.kind = &startup_;
}

void SchedulerCore::Serialize(Snapshot& snapshot) {
  bool has_started = started_ != nullptr;
  snapshot(roster_, context_.job, startup_, has_started);
  if (snapshot.is_reading() && has_started && !snapshot.has_failed()) {
    started_ = startup_.Blank();
    context_.kind = started_.get();
  }
  if (started_) started_->Serialize(snapshot);
  // The context comes late, since making the other parts changes it.
  snapshot(programs_, losses_, watchdog_, departures_, context_, asking_stacks_, ended_at_,
           dropped_messages_, refusals_, takeovers_, cargo_port_, is_interrupted_);
}

void SchedulerCore::TakeOver(std::string_view account, int cargo_port, absl::Duration pause) {
  cargo_port_ = cargo_port;
  ++takeovers_;
  context_.time_away += pause;
  context_.disk_backlog = 0;
  if (outcome()) {
    ended_at_ = context_.now;
    return;
  }
  context_.Warn("the scheduler ", account,
                "; the new one takes over, with no step lost, after a pause of ",
                absl::ToInt64Milliseconds(pause), " ms");
  for (const Member& node : roster_.nodes()) OfferCargoPort(node);
  context_.kind->RepeatLostWork();
  Advance();
}

void SchedulerCore::OnMessage(const std::string& peer, const Control& message, const Bytes& payload,
                              absl::Time now) {
  context_.now = now;
  const Member* from = roster_.Hear(peer, now);
  if (from == nullptr && message.has_ask_stacks()) {
    AskForStacks(peer);
  } else if (from == nullptr) {
    const absl::StatusOr<const Member*> member = Admit(peer, message);
    if (!member.ok()) Refuse(peer, message.registration().host_name(), member.status());
    if (member.ok() && *member != nullptr) Welcome(**member);
  } else if (const proto::Heartbeat& progress = message.heartbeat(); message.has_heartbeat()) {
    if (progress.samples() != from->progress.samples()) watchdog_.NoteProgress();
    if (progress.has_spans())
      context_.effects.spans.push_back({from->Name(), from->incarnation, progress.spans()});
    if (progress.got_sigterm() && from->role != proto::LAUNCHER) departures_.OnSigterm(*from);
    roster_.NoteHeartbeat(*from, progress, now);
  } else if (message.has_stacks()) {
    for (const std::string& asker : asking_stacks_)
      *context_.Send(asker).mutable_stacks() = message.stacks();
  } else if (!outcome()) {
    const absl::StatusOr<bool> is_understood = Handle(*from, message, payload);
    if (is_understood.ok() && !*is_understood) {
      ++dropped_messages_;
      return;
    }
    watchdog_.NoteProgress();
    Advance(is_understood.status());
  }
}

// Null for a stranger's message that asks for no place.
absl::StatusOr<const Member*> SchedulerCore::Admit(const std::string& peer,
                                                   const Control& message) {
  if (message.has_protocol_version() && message.protocol_version() != kProtocolVersion)
    return BadInput("it speaks protocol version ", message.protocol_version(),
                    " and the scheduler speaks version ", kProtocolVersion,
                    "; run the same Lockstep on every host");
  if (!message.has_registration() || !message.has_protocol_version()) {
    ++dropped_messages_;
    context_.effects.dismissed.push_back(peer);
    return nullptr;
  }
  RETURN_IF_ERROR(CheckAgrees(message.registration().job(), context_.job));
  if (message.registration().has_new_workers() && !context_.kind->can_recover())
    return Failure(context_.kind->WhyNoneMayJoin());
  if (outcome()) return Failure("the job has ended: ", outcome()->reason());
  return roster_.Admit(peer, message.registration(), context_.now);
}

void SchedulerCore::AskForStacks(const std::string& peer) {
  constexpr size_t kMostAskers = 4;
  asking_stacks_.push_back(peer);
  if (asking_stacks_.size() > kMostAskers) {
    context_.effects.dismissed.push_back(asking_stacks_.front());
    asking_stacks_.pop_front();
  }
  for (const Member& member : roster_.all()) {
    if (member.role == proto::LAUNCHER && member.is_present())
      context_.Send(member.peer).set_ask_stacks(true);
  }
}

void SchedulerCore::Welcome(const Member& member) {
  watchdog_.NoteProgress();
  if (member.role == proto::WORKER) programs_.NoteJoined();
  const int new_workers = member.registration.new_workers();
  const int rank =
      new_workers > 0 ? static_cast<int>(roster_.workers().size()) - new_workers : member.rank;
  proto::Welcome& welcome = *context_.Send(member.peer).mutable_welcome();
  welcome.set_rank(rank);
  welcome.set_num_workers(roster_.first_workers());
  welcome.set_incarnation(member.incarnation);
  *welcome.mutable_job() = context_.job;
  if (startup_.files().model_text) welcome.set_model_text(*startup_.files().model_text);
  for (const int shard : FirstShards(rank, roster_.first_workers(), context_.job.num_shards()))
    welcome.add_shards(shard);
  OfferCargoPort(member);
}

void SchedulerCore::OfferCargoPort(const Member& node) {
  const bool is_script = node.ready && node.ready->kind() == proto::Ready::PROGRAM;
  if (!node.is_present() || (node.role != proto::SERVER && !is_script)) return;
  proto::CargoPort& where = *context_.Send(node.peer).mutable_cargo_port();
  where.set_port(cargo_port_);
  where.set_name(CargoName(takeovers_, node.peer));
}

void SchedulerCore::Refuse(const std::string& peer, const std::string& host,
                           const absl::Status& cause) {
  constexpr int kMaxRefusalsLogged = 20;
  const std::string reason = absl::StrCat(
      "refused a node", host.empty() ? "" : " on " + host.substr(0, 255), ": ", cause.message());
  const bool is_too_late = outcome() && outcome()->exit_status() == 0;
  *context_.Send(peer).mutable_stop() =
      is_too_late ? *outcome() : OutcomeOf(ExitStatusFor(cause), "the scheduler " + reason);
  context_.effects.dismissed.push_back(peer);
  if (!outcome() && ++refusals_ <= kMaxRefusalsLogged) context_.Warn(reason);
}

absl::StatusOr<bool> SchedulerCore::Handle(const Member& from, const Control& message,
                                           const Bytes& payload) {
  if (message.has_failure()) {
    losses_.OnFailure(from, message.failure());
  } else if (from.role == proto::LAUNCHER) {
    if (message.has_program_note()) return losses_.OnProgramNote(message.program_note());
    if (const proto::NodeName& name = message.agent_got_sigterm();
        message.has_agent_got_sigterm()) {
      const Member* node = roster_.Find(name.role(), name.rank());
      if (node == nullptr || node->role == proto::LAUNCHER) return false;
      departures_.OnSigterm(*node);
      return true;
    }
    if (!message.has_interrupt())
      return message.has_node_exited() && losses_.OnNodeExited(message.node_exited());
    Interrupt(AsFailure(message.interrupt().exit_status(), message.interrupt().reason()),
              context_.now);
  } else if (message.has_leaving() && from.role == proto::WORKER) {
    losses_.LetLeave(from);
  } else if (message.has_listening()) {
    return roster_.NoteAddress(from, message.listening());
  } else if (message.has_ready()) {
    if (!roster_.NoteReady(from, message.ready(), context_.job.num_shards())) return false;
    OfferCargoPort(from);
    if (const absl::Status fits = context_.kind->CheckWorker(from); !fits.ok())
      losses_.Lose(from, fits.message(), kExitBadInput, /*may_restart=*/false);
  } else {
    if (message.has_set_up() && !(started_ && roster_.NoteSetUp(from, message.set_up())))
      return false;
    return context_.kind->OnMessage(from, message, payload);
  }
  return true;
}

void SchedulerCore::OnPeerGone(const std::string& peer, absl::Time now) {
  context_.now = now;
  if (const Member* member = roster_.Hear(peer, now)) losses_.OnPeerGone(*member);
  Advance();
}

void SchedulerCore::OnTick(absl::Time now) {
  context_.now = now;
  for (const Member& member : roster_.all()) {
    if (member.is_present()) context_.Send(member.peer).mutable_heartbeat();
  }
  if (!outcome()) watchdog_.CheckMembers();
  if (!outcome()) watchdog_.CheckDisk();
  if (!outcome()) watchdog_.CheckProgress();
  if (!outcome() && !is_interrupted_ && !departures_.is_empty()) departures_.Check(Status(now));
  Advance();
}

void SchedulerCore::OnDisk(const DiskResult& result, absl::Time now) {
  context_.now = now;
  watchdog_.NoteProgress();
  --context_.disk_backlog;
  if (outcome()) return;
  if (const auto* read = std::get_if<BytesRead>(&result); read != nullptr && !read->status.ok()) {
    Advance(read->status);
    return;
  }
  Advance(std::holds_alternative<std::monostate>(result) ? absl::OkStatus()
                                                         : context_.kind->OnDisk(result));
}

void SchedulerCore::Interrupt(const proto::Outcome& outcome, absl::Time now) {
  context_.now = now;
  if (std::exchange(is_interrupted_, true) && outcome.exit_status() == 128 + SIGTERM) return;
  if (context_.outcome || context_.interruption || !context_.kind->can_recover()) {
    if (context_.outcome || !programs_.PassOn(outcome)) context_.End(outcome);
  } else {
    context_.Log("Writing a checkpoint before stopping; Ctrl-C now stops at once");
    context_.interruption = outcome;
    watchdog_.NoteProgress();
  }
  Advance();
}

void SchedulerCore::Advance(absl::Status status) {
  losses_.RestartKilledWorkers();
  if (const std::optional<proto::Outcome> failure = programs_.Verdict();
      failure && !outcome() && losses_.RestartRanksOrEnd(*failure)) {
    context_.kind = &startup_;
    started_.reset();
  }
  const auto goes_on = [&] { return status.ok() && !outcome() && !programs_.is_failing(); };
  if (goes_on() && !started_) {
    absl::StatusOr<std::unique_ptr<JobKind>> started = startup_.StartIfReady();
    status = started.status();
    if (status.ok()) started_ = *std::move(started);
    if (started_) context_.kind = started_.get();
  }
  if (goes_on()) status = context_.kind->Advance();
  if (!status.ok()) losses_.EndWith(status);
  if (outcome() && !ended_at_) AnnounceEnd();
}

void SchedulerCore::AnnounceEnd() {
  ended_at_ = context_.now;
  for (const Member& member : roster_.all()) {
    if (member.is_present()) *context_.Send(member.peer).mutable_stop() = *outcome();
  }
  context_.kind->OnEnd();
  if (outcome()->exit_status() == 0) {
    context_.Log("Finished: ", outcome()->reason());
    return;
  }
  if (const proto::JobStatus status = Status(context_.now);
      context_.kind->can_recover() && status.has_checkpoint_step())
    context_.Log("The last checkpoint is that of step ", status.checkpoint_step(), "; ",
                 ShellQuoted("--out=" + context_.job.out()), " --resume goes on from there");
  context_.effects.lines.push_back(
      {SchedulerEffects::Severity::kError, "error: " + outcome()->reason()});
}

bool SchedulerCore::CanExit(absl::Time now) const {
  constexpr absl::Duration kTimeToLeave = absl::Seconds(1);
  return ended_at_ && (now - *ended_at_ > kTimeToLeave ||
                       std::ranges::none_of(roster_.nodes(), &Member::is_present));
}

proto::JobStatus SchedulerCore::Status(absl::Time now) const {
  proto::JobStatus status;
  status.set_num_epochs(context_.job.num_epochs());
  proto::JobStatus::Node& scheduler = *status.add_nodes();
  roster_.AddToStatus(now, status);
  context_.kind->AddToStatus(status);
  programs_.AddToStatus(status);
  if (outcome()) {
    status.set_state(
        NameOf(outcome()->exit_status() == 0 ? JobState::kFinished : JobState::kFailed));
    *status.mutable_outcome() = *outcome();
  }
  scheduler.set_name("scheduler");
  scheduler.set_state(status.state());
  scheduler.set_step(status.step());
  scheduler.set_restarts(takeovers_);
  scheduler.set_dropped_messages(dropped_messages_);
  return status;
}

}  // namespace lockstep
