#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/host.h"
#include "net/uplink.h"
#include "tools/launcher/fleet.h"
#include "tools/launcher/output.h"

namespace lockstep {

proto::Outcome InterruptedBy(int signal);

// Sees a job through, once its hosts are checked. The scheduler decides how it ends; the supervisor
// tells it what only a parent can know, such as how a process died.
class Supervisor {
 public:
  // All references must outlive it.
  Supervisor(const LaunchPlan& plan, std::string folder, Network& network, Fleet& fleet,
             JobOutput& output, Console& console, const Signals& signals);

  // The fleet's next events. Fails if the user has interrupted the launch.
  absl::StatusOr<std::vector<Fleet::Event>> Poll();

  proto::Outcome Run();

  // Set once the launcher has decided to end the job.
  const std::optional<proto::Outcome>& own_outcome() const { return own_outcome_; }

 private:
  absl::Status StartScheduler();
  void StartNode(int process, int scheduler_port);
  void Step();
  void OnExit(int process, const proto::Outcome& outcome);
  void TendScheduler();
  void Interrupt(const proto::Outcome& outcome);
  bool AllHaveExited() const;

  const LaunchPlan& plan_;
  const std::string folder_;
  Network& network_;
  Fleet& fleet_;
  JobOutput& output_;
  Console& console_;
  const Signals& signals_;

  std::optional<Uplink> scheduler_;
  std::vector<std::optional<proto::Outcome>> exits_;  // For each node.
  std::optional<proto::Outcome> own_outcome_;
  absl::Time give_up_at_ = absl::InfiniteFuture();
};

}  // namespace lockstep
