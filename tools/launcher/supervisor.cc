#include "tools/launcher/supervisor.h"

#include <algorithm>

#include "base/clock.h"
#include "base/text.h"
#include "job/job.h"
#include "job/run_folder.h"
#include "net/address.h"
#include "node/scheduler_link.h"
#include "tools/launcher/preflight.h"

namespace lockstep {
namespace {

constexpr int kScheduler = 0;
// For the scheduler to log why the job ends, and for the nodes to take their leave.
constexpr absl::Duration kTimeToStop = absl::Milliseconds(1500);

}  // namespace

proto::Outcome InterruptedBy(int signal) {
  return OutcomeOf(128 + signal, "interrupted by " + SignalName(signal));
}

Supervisor::Supervisor(LaunchPlan& plan, std::string folder, Network& network, Fleet& fleet,
                       JobOutput& output, const Signals& signals)
    : plan_(plan),
      folder_(std::move(folder)),
      network_(network),
      fleet_(fleet),
      output_(output),
      signals_(signals),
      succession_(plan.job.max_restarts()),
      processes_(plan.nodes.size()) {}

absl::StatusOr<std::vector<Fleet::Event>> Supervisor::Poll() {
  // Until the scheduler has said where it listens, there is a file to look at.
  std::vector<Fleet::Event> events =
      scheduler_ ? fleet_.Poll(&scheduler_->socket(), signals_.fd(),
                               std::min(give_up_at_ - MonotonicNow(), scheduler_->UntilHeartbeat()))
                 : fleet_.Poll(nullptr, signals_.fd(), absl::Milliseconds(5));
  while (const std::optional<int> signal = signals_.Next()) {
    if (*signal != SIGCHLD) OnSignal(*signal);
  }
  for (const auto& [site, message] : events) {
    if (message.has_got_sigterm()) OnAgentGotSigterm(site);
  }
  if (own_outcome_ && !scheduler_) return absl::CancelledError(own_outcome_->reason());
  return events;
}

void Supervisor::OnSignal(int signal) {
  // A second Ctrl-C waits for nothing. SIGTERM often comes by several ways at once.
  if (own_outcome_ && signal != SIGTERM) give_up_at_ = absl::InfinitePast();
  // The scheduler has deadlines of its own for the last checkpoint.
  Interrupt(InterruptedBy(signal),
            plan_.invitation ? absl::ZeroDuration() : absl::Seconds(plan_.job.step_timeout()));
}

void Supervisor::OnAgentGotSigterm(int site) {
  if (site == 0 || !is_welcome_ || processes_[kScheduler].exit) {
    OnSignal(SIGTERM);
    return;
  }
  leaving_sites_.insert(site);
  for (const NodePlan& node : plan_.nodes) {
    if (node.site != site) continue;
    proto::Control message;
    message.mutable_agent_got_sigterm()->set_role(*node.role);
    message.mutable_agent_got_sigterm()->set_rank(node.rank);
    scheduler_->Send(message);
  }
}

void Supervisor::ReleaseLeavingSites() {
  for (const int site : leaving_sites_) {
    bool is_in_use = false;
    for (int process = 0; process < std::ssize(processes_); ++process) {
      const Process& state = processes_[process];
      is_in_use |= plan_.nodes[process].site == site && !state.exit && !state.awaits_agent;
    }
    proto::AgentMessage order;
    order.mutable_shutdown();
    if (!is_in_use) fleet_.Send(site, std::move(order));
  }
}

void Supervisor::Interrupt(const proto::Outcome& outcome, absl::Duration patience) {
  give_up_at_ = std::min(give_up_at_, MonotonicNow() + patience);
  if (own_outcome_) return;
  own_outcome_ = outcome;
  if (!scheduler_ || plan_.invitation) return;
  proto::Control message;
  *message.mutable_interrupt() = *own_outcome_;
  scheduler_->Send(message);
}

proto::Outcome Supervisor::Run() {
  const absl::Status started = Register();
  if (!started.ok() && !processes_[kScheduler].exit)
    return own_outcome_.value_or(OutcomeOf(started));
  for (int process = 1; started.ok() && process < std::ssize(processes_); ++process)
    StartNode(process);
  while (started.ok() && !IsOver()) Step();
  for (int process = 0; process < std::ssize(processes_); ++process) {
    output_.Finish(process);
    if (plan_.invitation && own_outcome_)
      OnExit(process, OutcomeOf(Failure("was ended with its `lockstep join`")));
  }
  if (!own_outcome_) return OutcomeOfNodes();
  return HasFinished() ? proto::Outcome() : *own_outcome_;
}

// An interruption can come too late to stop anything, as during the last save.
bool Supervisor::HasFinished() const {
  for (int process = 0; process < std::ssize(processes_); ++process) {
    const std::optional<proto::Outcome>& exit = processes_[process].exit;
    if ((process == kScheduler || plan_.nodes[process].is_users_program) &&
        (!exit || exit->exit_status() != 0))
      return false;
  }
  return !plan_.invitation && !has_signalled_ranks_;
}

// A node can fail after the scheduler has finished, as a user's script may in its last lines.
proto::Outcome Supervisor::OutcomeOfNodes() const {
  if (plan_.invitation && processes_[kScheduler].exit) return *processes_[kScheduler].exit;
  for (int process = 0; process < std::ssize(processes_); ++process) {
    const NodePlan& node = plan_.nodes[process];
    const Process& state = processes_[process];
    proto::Outcome outcome =
        state.exit.value_or(OutcomeOf(Failure("did not exit after the job had finished")));
    const bool was_needed =
        node.is_scheduler() || (!state.replacement && state.restarts == 0 &&
                                (node.is_users_program || state.has_exited_by_itself));
    if (outcome.exit_status() == 0 || !was_needed) continue;
    outcome.set_reason(
        absl::StrCat(node.Name(), " on ", fleet_.sites()[node.site].label, " ", outcome.reason()));
    return outcome;
  }
  return {};
}

absl::StatusOr<int> Supervisor::StartScheduler() {
  if (!plan_.invitation) StartNode(kScheduler);
  const absl::Duration limit = plan_.SetUpTimeout();
  absl::StatusOr<proto::JobStatus> status;
  for (absl::Time deadline = MonotonicNow() + limit; !(status = ReadJobStatus(folder_)).ok();
       Step()) {
    if (processes_[kScheduler].exit || own_outcome_) return Failure("the scheduler did not start");
    if (MonotonicNow() < deadline) continue;
    if (!MayRestartScheduler() || succession_.awaits_exit())
      return Failure("the scheduler did not listen within ", DurationText(limit));
    KillScheduler("it did not listen within " + DurationText(limit));
    deadline = MonotonicNow() + limit;
  }
  return status->port();
}

absl::Status Supervisor::Register() {
  ASSIGN_OR_RETURN(port_, StartScheduler());
  constexpr Uplink::Head kHead = Uplink::Head::kScheduler;
  const std::string host = OwnAddress(plan_);
  const absl::Duration timeout = NodeTimeout(plan_.job);
  ASSIGN_OR_RETURN(const std::vector<std::string> addresses, Resolve(host));
  // The launch's own may have to be replaced before it has answered.
  ASSIGN_OR_RETURN(scheduler_,
                   plan_.invitation
                       ? Uplink::Connect(network_, kHead, host, port_, timeout, timeout)
                       : Uplink::Begin(network_, kHead, host, addresses.front(), port_, timeout));
  proto::Control message = Registration(proto::LAUNCHER, {});
  if (plan_.invitation)
    message.mutable_registration()->set_new_workers(static_cast<int>(processes_.size()) - 1);
  if (plan_.nodes[1].is_users_program && !plan_.invitation) ranks_.emplace(plan_, fleet_);
  for (const NodePlan& node : plan_.nodes) {
    if (ranks_ && node.is_users_program)
      message.mutable_registration()->add_program_ranks(ranks_->RankOf(node.rank));
  }
  scheduler_->Send(message);
  while (!is_welcome_ && !processes_[kScheduler].exit && !own_outcome_)
    Step();  // Its silence ends this.
  return is_welcome_ ? absl::OkStatus() : Failure("the scheduler did not answer");
}

void Supervisor::StartNode(int process) {
  const NodePlan& node = plan_.nodes[process];
  proto::AgentMessage message;
  proto::AgentMessage::Start& start = *message.mutable_start();
  start.set_process(process);
  start.mutable_command()->Assign(node.command.begin(), node.command.end());
  if (node.is_users_program) start.set_program_address("");
  if (node.is_users_program && ranks_) ranks_->AddVariables(node, restarts_of_all_, start);
  start.mutable_environment()->Add(node.environment.begin(), node.environment.end());
  const std::string& host = fleet_.sites()[node.site].label;
  const auto is_neighbour = [&](const NodePlan& other) {
    return other.role == node.role && fleet_.sites()[other.site].label == host;
  };
  start.add_environment(absl::StrCat(
      "LOCKSTEP_LOCAL_RANK=",
      std::count_if(plan_.nodes.begin(), plan_.nodes.begin() + process, is_neighbour)));
  start.add_environment("LOCKSTEP_HOST=" + host);
  start.add_environment(absl::StrCat("DMLC_PS_ROOT_PORT=", port_));
  if (node.role)
    start.add_environment(absl::StrCat(
        node.role == proto::WORKER ? "DMLC_WORKER_ID=" : "DMLC_SERVER_ID=", node.rank));
  if (node.is_scheduler()) {
    start.add_command("--out=" + folder_);
    start.add_environment("DMLC_PS_ROOT_URI=" + LauncherAddresses(plan_)[0]);
    for (const std::string& setting : succession_.Begin(output_.scheduler_lines()))
      start.add_environment(setting);
  }
  fleet_.Send(node.site, std::move(message));
}

void Supervisor::Restart(int process) {
  Process& state = processes_[process];
  if (!state.exit || state.replacement.value_or(0) == 0 || own_outcome_ ||
      processes_[kScheduler].exit)
    return;
  if (restarts_together_ && plan_.nodes[process].is_users_program) {
    RestartAllRanks();
  } else {
    AwaitAgent(process);
  }
  StartWhereAgentsAre();
}

// An old rank 0 would still have the port, and any old rank its GPU's memory.
void Supervisor::RestartAllRanks() {
  std::vector<int> workers;
  for (int process = 0; process < std::ssize(processes_); ++process) {
    if (!plan_.nodes[process].is_users_program) continue;
    if (!processes_[process].exit || !processes_[process].replacement) return;
    workers.push_back(process);
  }
  ++restarts_of_all_;
  for (const int process : workers) AwaitAgent(process);
}

void Supervisor::AwaitAgent(int process) {
  Process& state = processes_[process];
  state = {.restarts = *state.replacement, .awaits_agent = true};
  const int site = plan_.nodes[process].site;
  if (const absl::Status lost = fleet_.sites()[site].lost; !lost.ok() && !fleet_.Revive(site))
    OnExit(process, OutcomeOf(Failure("could not be started: ", lost.message())));
}

void Supervisor::StartWhereAgentsAre() {
  const auto has_agent = [&](const NodePlan& node) {
    return fleet_.sites()[node.site].is_live() && !leaving_sites_.contains(node.site);
  };
  // A new agent of rank 0 has a new port, which all ranks must be given.
  const bool ranks_must_wait = restarts_together_ && !has_agent(plan_.nodes[1]);
  for (int process = 0; process < std::ssize(processes_); ++process) {
    const NodePlan& node = plan_.nodes[process];
    if (has_agent(node) && !(node.is_users_program && ranks_must_wait) &&
        std::exchange(processes_[process].awaits_agent, false))
      StartNode(process);
  }
  if (std::ranges::none_of(processes_, [](const Process& state) {
        return state.awaits_agent || state.replacement.value_or(0) > 0;
      }))
    restarts_together_ = false;
}

void Supervisor::Step() {
  for (const auto& [site, message] : Poll().value_or(std::vector<Fleet::Event>()))
    OnAgentEvent(site, message);
  if (scheduler_) TendScheduler();
  ReleaseLeavingSites();
  output_.ShowBars();
}

void Supervisor::OnAgentEvent(int site, const proto::AgentMessage& message) {
  const auto runs_here = [&](int process) {
    return process >= 0 && process < std::ssize(processes_) && plan_.nodes[process].site == site;
  };
  if (message.has_output() && runs_here(message.output().process())) {
    output_.Take(message.output().process(), message.output().is_stderr(), message.output().text());
  } else if (message.has_exited() && runs_here(message.exited().process())) {
    OnExit(message.exited().process(), message.exited().outcome(), message.exited().by_itself());
  } else if (message.has_news() && runs_here(message.news().process())) {
    OnNews(message.news().process(), message.news());
  } else if (message.has_hello()) {
    fleet_.Send(site, CheckFor(plan_, site));
    StartWhereAgentsAre();
  } else if (const absl::Status lost = fleet_.sites()[site].lost; !lost.ok()) {
    OnSiteLost(site, lost);
  }
}

void Supervisor::OnSiteLost(int site, const absl::Status& cause) {
  const bool has_left = leaving_sites_.erase(site) > 0;
  for (int process = 0; process < std::ssize(processes_); ++process) {
    if (plan_.nodes[process].site != site) continue;
    // A restart that has waited for the old agent to leave gets a new one.
    const bool waits_on = has_left && processes_[process].awaits_agent &&
                          (fleet_.sites()[site].lost.ok() || fleet_.Revive(site));
    if (!waits_on)
      OnExit(process, OutcomeOf(Failure("went down with its host: ", cause.message())));
  }
}

void Supervisor::OnNews(int process, const proto::AgentMessage::News& news) {
  const NodePlan& node = plan_.nodes[process];
  if (!scheduler_ || node.role != proto::WORKER) return;
  proto::Control message;
  if (news.has_stacks()) {
    message.mutable_stacks()->set_worker(node.rank);
    message.mutable_stacks()->set_text(news.stacks());
  } else {
    proto::ProgramNote& note = *message.mutable_program_note() = news.note();
    note.set_worker(node.rank);
    note.set_restarts(processes_[process].restarts);
    note.set_host_name(fleet_.sites()[node.site].label);
  }
  scheduler_->Send(message);
}

void Supervisor::OnExit(int process, const proto::Outcome& outcome, bool by_itself) {
  Process& state = processes_[process];
  if (state.exit) return;
  if (process == kScheduler && !by_itself && MayRestartScheduler()) {
    output_.Finish(process);
    succession_.NoteLoss("it " + outcome.reason(), scheduler_ ? &*scheduler_ : nullptr);
    StartNode(process);
    return;
  }
  state.exit = outcome;
  if (process == kScheduler && !by_itself && !succession_.has_restart_left())
    absl::StrAppend(state.exit->mutable_reason(), " and has no restart left (--max_restarts)");
  state.has_exited_by_itself = by_itself;
  state.awaits_agent = false;
  output_.Finish(process);
  const NodePlan& node = plan_.nodes[process];
  if (node.is_scheduler()) {
    scheduler_ended_at_ = MonotonicNow();
    output_.EndJobProgress();
  } else if (state.replacement) {
    Restart(process);
  } else if (scheduler_) {
    proto::Control message;
    proto::NodeExited& exited = *message.mutable_node_exited();
    exited.set_role(*node.role);
    exited.set_rank(node.rank);
    exited.set_host_name(fleet_.sites()[node.site].label);
    *exited.mutable_outcome() = outcome;
    exited.set_restarts(state.restarts);
    exited.set_by_itself(by_itself);
    scheduler_->Send(message);
  }
}

void Supervisor::OnSchedulerMessage(const proto::Control& message) {
  if (message.has_welcome() && !std::exchange(is_welcome_, true) && plan_.invitation) {
    for (NodePlan& node : std::span(plan_.nodes).subspan(1)) node.rank += message.welcome().rank();
    output_.Say(absl::StrCat("Adding ", Count(std::ssize(plan_.nodes) - 1, "worker"), " from rank ",
                             message.welcome().rank(), " on; the job's own log tells how it goes"));
  }
  if (message.has_stop() && plan_.invitation) OnExit(kScheduler, message.stop());
  if (message.has_replace()) OnReplace(message.replace());
  if (message.has_signal_ranks()) SignalRanks(message.signal_ranks());
  if (message.has_ask_stacks()) {
    proto::AgentMessage question;
    question.mutable_ask_stacks();
    for (int site = 0; site < std::ssize(plan_.sites); ++site) fleet_.Send(site, question);
  }
}

void Supervisor::OnReplace(const proto::Replace& replace) {
  const auto is_meant = [&](const NodePlan& node) {
    return node.role == replace.role() && node.rank == replace.rank();
  };
  const auto node = std::ranges::find_if(plan_.nodes, is_meant);
  if (node == plan_.nodes.end()) return;
  const auto process = static_cast<int>(node - plan_.nodes.begin());
  Process& state = processes_[process];
  state.replacement = replace.restart();
  restarts_together_ |= replace.together();
  if (state.awaits_agent) OnExit(process, {});
  if (state.exit) {
    Restart(process);
  } else {
    proto::AgentMessage order;
    if (replace.together()) {
      order.set_terminate(process);
    } else {
      order.set_kill(process);
    }
    fleet_.Send(node->site, std::move(order));
  }
}

void Supervisor::SignalRanks(int signal) {
  if (!own_outcome_) own_outcome_ = InterruptedBy(signal);
  if (give_up_at_ > MonotonicNow()) give_up_at_ = MonotonicNow() + kRanksTimeToStop;
  has_signalled_ranks_ = true;
  proto::AgentMessage order;
  order.set_signal_programs(signal);
  for (int site = 0; site < std::ssize(plan_.sites); ++site) fleet_.Send(site, order);
}

bool Supervisor::MayRestartScheduler() const {
  return !plan_.invitation && succession_.has_restart_left() && MonotonicNow() < give_up_at_ &&
         fleet_.sites()[plan_.nodes[kScheduler].site].is_live();
}

void Supervisor::KillScheduler(const std::string& why) {
  succession_.NoteLoss(why, scheduler_ ? &*scheduler_ : nullptr);
  proto::AgentMessage order;
  order.set_kill(kScheduler);
  fleet_.Send(plan_.nodes[kScheduler].site, std::move(order));
}

void Supervisor::TendScheduler() {
  proto::Control message;
  while (scheduler_->Receive(message)) {
    succession_.OnHeard(*scheduler_);
    OnSchedulerMessage(message);
  }
  if (!scheduler_->TakeHeartbeatTurn() || processes_[kScheduler].exit) return;
  message.Clear();
  message.mutable_heartbeat();
  scheduler_->Send(message);
  output_.RefreshJobProgress();
  // If the launch's own has hung up, its exit status is on the way, and says more.
  absl::Status status = plan_.invitation ? scheduler_->Check() : succession_.CheckDeadline();
  if (!plan_.invitation && !succession_.is_under_way() && scheduler_->IsFrozen()) {
    const std::string why =
        "silent for " + DurationText(NodeTimeout(plan_.job)) + ", --node_timeout";
    if (MayRestartScheduler()) {
      KillScheduler(why);
    } else {
      status = Failure("the scheduler was lost (", why, ") and has no restart left");
    }
  }
  if (!status.ok()) Interrupt(OutcomeOf(status), kTimeToStop);
}

bool Supervisor::IsOver() const {
  const std::optional<proto::Outcome>& end = processes_[kScheduler].exit;
  if (!end || MonotonicNow() > give_up_at_) return MonotonicNow() > give_up_at_;
  for (int process = 1; process < std::ssize(processes_); ++process) {
    // After a finished job a user's program may have more to do. One that is still being restarted
    // has come too late.
    const Process& state = processes_[process];
    if (has_signalled_ranks_ && plan_.nodes[process].is_users_program && !state.exit) return false;
    const absl::Duration rest =
        end->exit_status() != 0 || own_outcome_ || state.replacement || state.awaits_agent
            ? absl::Milliseconds(300)
        : plan_.nodes[process].is_users_program ? absl::Seconds(plan_.job.step_timeout())
        : state.restarts > 0                    ? kTimeToStop
                                                : NodeTimeout(plan_.job);
    if (!state.exit && MonotonicNow() < scheduler_ended_at_ + rest) return false;
  }
  return true;
}

}  // namespace lockstep
