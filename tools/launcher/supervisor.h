#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/host.h"
#include "net/uplink.h"
#include "tools/launcher/fleet.h"
#include "tools/launcher/output.h"
#include "tools/launcher/ranks.h"
#include "tools/launcher/succession.h"

namespace lockstep {

proto::Outcome InterruptedBy(int signal);

// Sees a job through, once its hosts are checked. The scheduler decides how it ends; the supervisor
// tells it what only a parent can know, such as how a process died, and replaces the nodes that it
// has given up on. It also replaces a scheduler that is killed or freezes.
class Supervisor {
 public:
  // All references must outlive it.
  Supervisor(LaunchPlan& plan, std::string folder, Network& network, Fleet& fleet,
             JobOutput& output, const Signals& signals);

  // The fleet's next events. Fails if the user has interrupted the launch.
  absl::StatusOr<std::vector<Fleet::Event>> Poll();

  proto::Outcome Run();

  // Set once the launcher has decided to end the job.
  const std::optional<proto::Outcome>& own_outcome() const { return own_outcome_; }

 private:
  struct Process {
    std::optional<proto::Outcome> exit;
    bool has_exited_by_itself = false;  // No signal ended it, and its host is there.
    int restarts = 0;
    std::optional<int> replacement;  // The scheduler's: the number of a restart, or 0 for none.
    bool awaits_agent = false;
  };

  absl::StatusOr<int> StartScheduler();  // Returns its port.
  absl::Status Register();
  void StartNode(int process);
  void Restart(int process);
  void RestartAllRanks();
  void AwaitAgent(int process);
  void StartWhereAgentsAre();
  void Step();
  void OnAgentEvent(int site, const proto::AgentMessage& message);
  void OnSiteLost(int site, const absl::Status& cause);
  void OnAgentGotSigterm(int site);
  void ReleaseLeavingSites();
  void OnNews(int process, const proto::AgentMessage::News& news);
  void OnReplace(const proto::Replace& replace);
  void OnExit(int process, const proto::Outcome& outcome, bool by_itself = false);
  void OnSchedulerMessage(const proto::Control& message);
  void SignalRanks(int signal);
  bool MayRestartScheduler() const;
  void KillScheduler(const std::string& why);  // Its exit starts the next one.
  void TendScheduler();
  void OnSignal(int signal);
  void Interrupt(const proto::Outcome& outcome, absl::Duration patience);
  bool IsOver() const;
  bool HasFinished() const;
  proto::Outcome OutcomeOfNodes() const;

  LaunchPlan& plan_;
  const std::string folder_;
  Network& network_;
  Fleet& fleet_;
  JobOutput& output_;
  const Signals& signals_;

  std::optional<Uplink> scheduler_;
  Succession succession_;
  std::optional<Ranks> ranks_;  // If the workers run a user's program, and have not joined later.
  bool restarts_together_ = false;
  int restarts_of_all_ = 0;
  bool has_signalled_ranks_ = false;
  int port_ = 0;
  bool is_welcome_ = false;
  std::vector<Process> processes_;  // For each node.
  std::set<int> leaving_sites_;     // Whose agents got SIGTERM.
  absl::Time scheduler_ended_at_ = absl::InfiniteFuture();
  std::optional<proto::Outcome> own_outcome_;
  absl::Time give_up_at_ = absl::InfiniteFuture();
};

}  // namespace lockstep
