#include "tools/launcher/supervisor.h"

#include <algorithm>

#include "base/clock.h"
#include "base/text.h"
#include "job/job.h"
#include "job/run_folder.h"
#include "net/scheduler_link.h"

namespace lockstep {
namespace {

constexpr int kScheduler = 0;
// For the scheduler to log why the job ends, and for the nodes to take their leave.
constexpr absl::Duration kTimeToStop = absl::Milliseconds(1500);

}  // namespace

proto::Outcome InterruptedBy(int signal) {
  proto::Outcome outcome;
  outcome.set_exit_status(128 + signal);
  outcome.set_reason("interrupted by " + SignalName(signal));
  return outcome;
}

Supervisor::Supervisor(const LaunchPlan& plan, std::string folder, Network& network, Fleet& fleet,
                       JobOutput& output, Console& console, const Signals& signals)
    : plan_(plan),
      folder_(std::move(folder)),
      network_(network),
      fleet_(fleet),
      output_(output),
      console_(console),
      signals_(signals),
      exits_(plan.nodes.size()) {}

absl::StatusOr<std::vector<Fleet::Event>> Supervisor::Poll() {
  // Until the scheduler has said where it listens, there is a file to look at.
  std::vector<Fleet::Event> events =
      scheduler_ ? fleet_.Poll(&scheduler_->socket(), signals_.fd(), give_up_at_ - MonotonicNow())
                 : fleet_.Poll(nullptr, signals_.fd(), absl::Milliseconds(5));
  while (const std::optional<int> signal = signals_.Next()) {
    if (*signal == SIGCHLD) continue;
    if (own_outcome_) give_up_at_ = absl::InfinitePast();  // A second Ctrl-C waits for nothing.
    Interrupt(InterruptedBy(*signal));
  }
  if (own_outcome_ && !scheduler_) return absl::CancelledError(own_outcome_->reason());
  return events;
}

void Supervisor::Interrupt(const proto::Outcome& outcome) {
  if (own_outcome_) return;
  own_outcome_ = outcome;
  give_up_at_ = std::min(give_up_at_, MonotonicNow() + kTimeToStop);
  if (!scheduler_) return;
  proto::Control message;
  *message.mutable_failure() = *own_outcome_;
  scheduler_->Send(message);
}

proto::Outcome Supervisor::Run() {
  const absl::Status started = StartScheduler();
  if (!started.ok() && !exits_[kScheduler]) return own_outcome_.value_or(OutcomeOf(started));
  while (started.ok() && !AllHaveExited() && MonotonicNow() < give_up_at_) Step();
  for (int process = 0; process < std::ssize(exits_); ++process) output_.Finish(process);

  if (own_outcome_) return *own_outcome_;
  // A node can fail after the scheduler has finished, as a user's script may in its last lines.
  for (int process = 0; process < std::ssize(exits_); ++process) {
    proto::Outcome outcome =
        exits_[process].value_or(OutcomeOf(Failure("did not exit after the job had finished")));
    if (outcome.exit_status() == 0) continue;
    outcome.set_reason(absl::StrCat(plan_.nodes[process].Name(), " on ",
                                    fleet_.sites()[plan_.nodes[process].site].label, " ",
                                    outcome.reason()));
    return outcome;
  }
  return {};
}

absl::Status Supervisor::StartScheduler() {
  StartNode(kScheduler, 0);
  const absl::Duration limit = plan_.SetUpTimeout();
  absl::StatusOr<proto::JobStatus> status;
  for (const absl::Time deadline = MonotonicNow() + limit; !(status = ReadJobStatus(folder_)).ok();
       Step()) {
    if (exits_[kScheduler] || own_outcome_) return Failure("the scheduler did not start");
    if (MonotonicNow() > deadline)
      return Failure("the scheduler did not listen within ", DurationText(limit));
  }
  const std::string address = plan_.IsLocal() ? LauncherAddresses(plan_)[0] : "127.0.0.1";
  ASSIGN_OR_RETURN(scheduler_, Uplink::Connect(network_, "the scheduler", address, status->port(),
                                               NodeTimeout(plan_.job), NodeTimeout(plan_.job)));
  scheduler_->Send(Registration(proto::LAUNCHER, {}));
  for (int process = 1; process < std::ssize(plan_.nodes); ++process)
    StartNode(process, status->port());
  return absl::OkStatus();
}

void Supervisor::StartNode(int process, int scheduler_port) {
  const NodePlan& node = plan_.nodes[process];
  proto::AgentMessage message;
  proto::AgentMessage::Start& start = *message.mutable_start();
  start.set_process(process);
  start.mutable_command()->Assign(node.command.begin(), node.command.end());
  start.mutable_environment()->Assign(node.environment.begin(), node.environment.end());
  const std::string& host = fleet_.sites()[node.site].label;
  const auto is_neighbour = [&](const NodePlan& other) {
    return other.role == node.role && fleet_.sites()[other.site].label == host;
  };
  start.add_environment(absl::StrCat(
      "LOCKSTEP_LOCAL_RANK=",
      std::count_if(plan_.nodes.begin(), plan_.nodes.begin() + process, is_neighbour)));
  start.add_environment("LOCKSTEP_HOST=" + host);
  start.add_environment(absl::StrCat("DMLC_PS_ROOT_PORT=", scheduler_port));
  if (node.is_scheduler()) {
    start.add_command("--out=" + folder_);
    start.add_environment("DMLC_PS_ROOT_URI=" + LauncherAddresses(plan_)[0]);
  }
  fleet_.Send(node.site, std::move(message));
}

void Supervisor::Step() {
  const auto runs_at = [&](int process, int site) {
    return process >= 0 && process < std::ssize(exits_) && plan_.nodes[process].site == site;
  };
  for (const auto& [site, message] : Poll().value_or(std::vector<Fleet::Event>())) {
    if (message.has_output() && runs_at(message.output().process(), site)) {
      output_.Take(message.output().process(), message.output().is_stderr(),
                   message.output().text());
    } else if (message.has_exited() && runs_at(message.exited().process(), site)) {
      OnExit(message.exited().process(), message.exited().outcome());
    } else if (const absl::Status& lost = fleet_.sites()[site].lost; !lost.ok()) {
      for (int process = 0; process < std::ssize(exits_); ++process) {
        if (runs_at(process, site))
          OnExit(process, OutcomeOf(Failure("was lost: ", lost.message())));
      }
    }
  }
  if (scheduler_) TendScheduler();
}

void Supervisor::OnExit(int process, const proto::Outcome& outcome) {
  if (exits_[process]) return;
  exits_[process] = outcome;
  output_.Finish(process);
  const NodePlan& node = plan_.nodes[process];
  if (node.is_scheduler()) {
    // After a finished job, a user's program may have more to do.
    const bool is_users_turn = outcome.exit_status() == 0 && plan_.nodes[1].is_users_program;
    const absl::Duration rest = is_users_turn ? absl::Seconds(plan_.job.step_timeout())
                                : outcome.exit_status() == 0 ? NodeTimeout(plan_.job)
                                                             : absl::Milliseconds(300);
    give_up_at_ = std::min(give_up_at_, MonotonicNow() + rest);
    console_.SetProgress("");
  } else if (scheduler_) {
    proto::Control message;
    proto::NodeExited& exited = *message.mutable_node_exited();
    exited.set_role(*node.role);
    exited.set_rank(node.rank);
    exited.set_host_name(fleet_.sites()[node.site].label);
    *exited.mutable_outcome() = outcome;
    scheduler_->Send(message);
  }
}

void Supervisor::TendScheduler() {
  proto::Control message;
  while (scheduler_->Receive(message)) {
  }
  if (!scheduler_->TakeHeartbeatTurn() || exits_[kScheduler]) return;
  message.Clear();
  message.mutable_heartbeat();
  scheduler_->Send(message);
  if (console_.shows_progress())
    console_.SetProgress(ProgressLine(ReadJobStatus(folder_).value_or(proto::JobStatus())));
  // If it has hung up, its exit status is on the way, and says more.
  if (const absl::Status status = scheduler_->Check();
      !status.ok() && scheduler_->socket().counts().disconnects == 0) {
    Interrupt(OutcomeOf(status));
  }
}

bool Supervisor::AllHaveExited() const {
  return std::ranges::all_of(
      exits_, [](const std::optional<proto::Outcome>& exit) { return exit.has_value(); });
}

}  // namespace lockstep
