#include "tools/launcher/agent.h"

#include <poll.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <deque>
#include <map>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "base/clock.h"
#include "base/host.h"
#include "base/text.h"
#include "job/environment.h"
#include "net/address.h"
#include "net/uplink.h"
#include "proto/agent.pb.h"
#include "protocol/outcome.h"
#include "tools/launcher/host_check.h"
#include "tools/launcher/process.h"
#include "tools/launcher/program_watch.h"
#include "tools/launcher/tree.h"

namespace lockstep {
namespace {

using proto::AgentMessage;

constexpr std::string_view kSiteFromEngine = "rank";
constexpr absl::Duration kTimeToEnd = absl::Seconds(2);  // From SIGTERM to SIGKILL.

// Left alone, gloo listens at whatever the host's name resolves to, which is often loopback.
std::vector<std::string> InterfaceSettings(const std::string& address) {
  const std::string name = InterfaceWith(address);
  if (name.empty()) return {};
  std::vector<std::string> settings = {"GLOO_SOCKET_IFNAME=" + name, "TP_SOCKET_IFNAME=" + name};
  if (IsLoopback(address)) settings.push_back("NCCL_SOCKET_IFNAME=" + name);
  return settings;
}

class Agent {
 public:
  Agent(Tree tree, std::string secret, Network& network, Uplink link, std::string launcher_host,
        absl::Duration timeout)
      : tree_(std::move(tree)),
        secret_(std::move(secret)),
        link_(std::move(link)),
        launcher_host_(std::move(launcher_host)),
        check_(network, launcher_host_, link_.address(), timeout) {}

  // Returns when the launcher asks for it, or else with an error.
  absl::Status Run(int site, const Signals& signals) {
    AgentMessage::Hello& hello = *outbox_.emplace_back().mutable_hello();
    hello.set_site(site);
    hello.set_host_name(HostName());
    hello.set_tree_id(tree_.id);
    hello.set_cores(UsableCores());
    hello.set_launcher_address(link_.address());
    ASSIGN_OR_RETURN(const ReservedPort port, ReservedPort::Make());
    hello.set_free_port(port.number);
    while (true) {
      AgentMessage message;
      while (link_.Receive(message)) {
        if (message.has_shutdown()) {
          // SIGTERM would only make Lockstep's own programs ask for a checkpoint.
          for (const auto& [pid, node] : nodes_) {
            if (!node.watch) kill(pid, SIGINT);
          }
          return absl::OkStatus();
        }
        if (message.has_check())
          *outbox_.emplace_back().mutable_findings() = check_.Check(message.check());
        if (message.has_probe()) check_.StartProbe(message.probe());
        if (message.has_start()) Start(message.start());
        for (auto& [pid, node] : nodes_) Obey(message, node);
      }
      RETURN_IF_ERROR(link_.Check());
      RETURN_IF_ERROR(HeedSignals(signals));
      if (auto findings = check_.TakeProbeResult())
        *outbox_.emplace_back().mutable_findings() = *std::move(findings);
      // While the launcher does not keep up, the pipes fill and hold the nodes back.
      for (auto& [pid, node] : nodes_) {
        if (outbox_.empty()) {
          ForwardNews(node);
          ForwardOutput(node);
        }
        Flush();
        if (MonotonicNow() > node.kill_at) kill(-pid, SIGKILL);
      }
      Reap();
      if (link_.TakeHeartbeatTurn() && outbox_.empty()) outbox_.emplace_back().mutable_heartbeat();
      Flush();
      Wait(signals);
    }
  }

 private:
  struct Node {
    int process = 0;
    Child child;
    std::optional<ProgramWatch> watch;  // Of a user's program.
    absl::Time kill_at = absl::InfiniteFuture();
  };

  // The nodes go on after SIGTERM, for a last checkpoint, as long as the launcher is there.
  absl::Status HeedSignals(const Signals& signals) {
    while (const std::optional<int> signal = signals.Next()) {
      if (*signal == SIGCHLD) continue;
      if (*signal != SIGTERM) return Failure("the agent got ", SignalName(*signal));
      if (!std::exchange(got_sigterm_, true)) outbox_.emplace_back().mutable_got_sigterm();
    }
    if (got_sigterm_ && link_.socket().TimeClosed() > absl::ZeroDuration())
      return Failure("the agent got SIGTERM");
    return absl::OkStatus();
  }

  void Obey(const AgentMessage& message, Node& node) {
    if (message.has_kill() && message.kill() == node.process) kill(-node.child.pid, SIGKILL);
    if (message.has_terminate() && message.terminate() == node.process) {
      kill(-node.child.pid, SIGTERM);
      node.kill_at = MonotonicNow() + kTimeToEnd;
    }
    if (message.has_signal_programs() && node.watch)
      kill(-node.child.pid, message.signal_programs());
    if (message.has_ask_stacks() && node.watch) node.watch->AskStacks(MonotonicNow());
    if (message.has_ask_stacks() && !node.watch) NewsOf(node).set_stacks("");
  }

  AgentMessage::News& NewsOf(const Node& node) {
    AgentMessage::News& news = *outbox_.emplace_back().mutable_news();
    news.set_process(node.process);
    return news;
  }

  void ForwardNews(Node& node) {
    if (!node.watch) return;
    for (const AgentMessage::News& news : node.watch->TakeNews(MonotonicNow()))
      NewsOf(node).MergeFrom(news);
  }

  absl::Status Spawn(const AgentMessage::Start& start, Node& node) {
    if (start.command().empty()) return Failure("there is no command");
    Command command = {.words = {start.command().begin(), start.command().end()}};
    // A rank that is left over from an enclosing job must not leak in.
    command.environment = {"DMLC_WORKER_ID", "DMLC_SERVER_ID", "LOCKSTEP_SECRET=" + secret_,
                           "DMLC_PS_ROOT_URI=" + launcher_host_};
    command.environment.insert(command.environment.end(), start.environment().begin(),
                               start.environment().end());
    command.environment.push_back(
        absl::StrCat("PATH=", tree_.Program(""), ":", ValueIn(start.environment(), "PATH")));
    std::vector<std::string> defaults = InterfaceSettings(start.program_address());
    defaults.insert(defaults.end(), start.defaults().begin(), start.defaults().end());
    for (const std::string& setting : defaults) {
      if (ValueIn(start.environment(), setting.substr(0, setting.find('='))).empty())
        command.environment.push_back(setting);
    }
    // With the last folder, a host needs no copy of the Python package.
    const std::string own_path = ValueIn(start.environment(), "PYTHONPATH");
    command.environment.push_back(
        absl::StrCat("PYTHONPATH=", (tree_.root / "lib/python-startup").string(), ":", own_path,
                     own_path.empty() ? "" : ":", (tree_.root / "lib/python").string()));
    if (start.has_program_address()) {
      ASSIGN_OR_RETURN(LocalListener listener, LocalListener::Open());
      command.environment.push_back(node.watch.emplace(std::move(listener)).Variable());
    }
    ASSIGN_OR_RETURN(node.child, lockstep::Spawn(command));
    return absl::OkStatus();
  }

  void Start(const AgentMessage::Start& start) {
    check_.StopListening();
    Node node;
    node.process = start.process();
    const absl::Status status = Spawn(start, node);
    if (const pid_t pid = node.child.pid; status.ok()) {
      if (node.watch) NewsOf(node).mutable_note()->set_pid(pid);
      nodes_[pid] = std::move(node);
      return;
    }
    AgentMessage::Exited& exited = *outbox_.emplace_back().mutable_exited();
    exited.set_process(start.process());
    *exited.mutable_outcome() = OutcomeOf(InContext("could not start", status));
    exited.set_by_itself(true);
  }

  bool ForwardOutput(Node& node) {
    const size_t before = outbox_.size();
    for (Descriptor* pipe : {&node.child.out, &node.child.error}) {
      std::string text = ReadAvailable(*pipe);
      if (text.empty()) continue;
      AgentMessage::Output& output = *outbox_.emplace_back().mutable_output();
      output.set_process(node.process);
      output.set_is_stderr(pipe == &node.child.error);
      output.set_text(std::move(text));
    }
    return outbox_.size() > before;
  }

  void Reap() {
    constexpr int kReadsToEmptyAPipe = 64;
    int wait_status = 0;
    for (pid_t pid = 0; (pid = waitpid(-1, &wait_status, WNOHANG)) > 0;) {
      const auto node = nodes_.find(pid);
      if (node == nodes_.end()) continue;  // An orphan that was adopted.
      // Its children must not outlast a restart.
      if (wait_status != 0 || node->second.kill_at != absl::InfiniteFuture()) kill(-pid, SIGKILL);
      ForwardNews(node->second);
      for (int i = 0; i < kReadsToEmptyAPipe && ForwardOutput(node->second); ++i) {
      }
      AgentMessage::Exited& exited = *outbox_.emplace_back().mutable_exited();
      exited.set_process(node->second.process);
      *exited.mutable_outcome() = OutcomeOfWait(wait_status);
      exited.set_by_itself(WIFEXITED(wait_status));
      nodes_.erase(node);
    }
  }

  void Flush() {
    while (!outbox_.empty() && link_.Send(outbox_.front())) outbox_.pop_front();
  }

  void Wait(const Signals& signals) {
    std::vector<int> fds = {signals.fd()};
    for (const auto& [pid, node] : nodes_) {
      for (const Descriptor* pipe : {&node.child.out, &node.child.error}) {
        if (pipe->valid() && outbox_.empty()) fds.push_back(pipe->get());
      }
      if (node.watch && outbox_.empty()) node.watch->AddDescriptors(fds);
    }
    const bool is_busy = !outbox_.empty() || check_.is_probing();
    Socket::Wait({{&link_.socket()}}, fds,
                 is_busy ? absl::Milliseconds(5) : link_.UntilHeartbeat());
  }

  const Tree tree_;
  const std::string secret_;
  Uplink link_;
  const std::string launcher_host_;
  HostCheck check_;
  std::map<pid_t, Node> nodes_;
  std::deque<AgentMessage> outbox_;
  bool got_sigterm_ = false;
};

absl::StatusOr<int> SiteFromEngine() {
  for (const char* name : {"OMPI_COMM_WORLD_RANK", "SLURM_PROCID"}) {
    if (int rank = 0; absl::SimpleAtoi(Variable(name), &rank) && rank >= 0 && rank < INT32_MAX)
      return rank + 1;
  }
  return Failure("neither mpirun nor srun has given this task a rank");
}

absl::StatusOr<std::string> SecretFromStdin(absl::Duration timeout) {
  std::string secret;
  Descriptor input(dup(STDIN_FILENO));
  for (const absl::Time deadline = MonotonicNow() + timeout; !secret.ends_with('\n');) {
    pollfd readable = {input.get(), POLLIN, 0};
    if (!input.valid() || secret.size() > 1024 || MonotonicNow() > deadline)
      return Failure("the job's secret did not arrive on standard input");
    if (poll(&readable, 1, 100) > 0) secret += ReadAvailable(input);
  }
  secret.pop_back();
  return secret;
}

// The address from which the login came is the best guess, unless it is a jump host's or a
// gateway's.
std::vector<std::string> ByPromise(std::vector<std::string> addresses) {
  const std::pair<std::string, std::string> login = absl::StrSplit(Variable("SSH_CONNECTION"), ' ');
  std::ranges::stable_partition(addresses, [&](const std::string& address) {
    return address == login.first && !IsLoopback(address);
  });
  return addresses;
}

}  // namespace

std::vector<std::string> AgentOptions::Arguments() const {
  std::vector<std::string> words = {"agent",
                                    site ? absl::StrCat(*site) : std::string(kSiteFromEngine),
                                    absl::StrCat(port), absl::FormatDuration(timeout)};
  words.insert(words.end(), addresses.begin(), addresses.end());
  return words;
}

absl::StatusOr<AgentOptions> AgentOptions::Parse(std::span<const std::string> words) {
  AgentOptions options;
  if (words.size() < 4 ||
      !(words[0] == kSiteFromEngine || absl::SimpleAtoi(words[0], &options.site.emplace())) ||
      !absl::SimpleAtoi(words[1], &options.port) ||
      !absl::ParseDuration(words[2], &options.timeout)) {
    return BadInput("`lockstep agent` is for the launcher to start");
  }
  options.addresses.assign(words.begin() + 3, words.end());
  return options;
}

absl::Status RunAgent(const AgentOptions& options) {
  const Signals signals;
  AdoptOrphans();
  ASSIGN_OR_RETURN(Tree tree, Tree::Own());
  ASSIGN_OR_RETURN(const int site, options.site ? *options.site : SiteFromEngine());
  ASSIGN_OR_RETURN(const std::string secret,
                   options.site ? SecretFromStdin(options.timeout) : SecretFromEnvironment());
  const absl::Duration patience = std::clamp(options.timeout, absl::Seconds(2), absl::Seconds(10));
  std::string host = options.addresses[0];
  if (options.addresses.size() > 1) {
    ASSIGN_OR_RETURN(
        host, InContext("cannot reach the scheduler's host",
                        FirstReachable(ByPromise(options.addresses), options.port, patience)));
  }
  Network network(secret);
  ASSIGN_OR_RETURN(Uplink link, Uplink::Connect(network, Uplink::Head::kLauncher, host,
                                                options.port, patience, options.timeout));
  Agent agent(std::move(tree), secret, network, std::move(link), host, patience);
  absl::Status status = agent.Run(site, signals);
  // An engine follows its SIGTERM with SIGKILL a second later.
  EndDescendants(status.ok() ? kTimeToEnd : absl::Milliseconds(500));
  return status;
}

}  // namespace lockstep
