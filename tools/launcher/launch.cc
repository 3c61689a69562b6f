#include "tools/launcher/launch.h"

#include <cstdio>
#include <future>

#include "base/text.h"
#include "job/run_folder.h"
#include "net/address.h"
#include "net/scheduler_link.h"
#include "net/secret.h"
#include "tools/launcher/preflight.h"
#include "tools/launcher/ssh.h"
#include "tools/launcher/supervisor.h"

namespace lockstep {
namespace {

// Returns the signal that interrupted it, if one did.
std::optional<int> PrepareSshHosts(const LaunchPlan& plan, const Tree& tree,
                                   const std::string& folder, const Signals& signals,
                                   JobOutput& output, Fleet& fleet) {
  std::atomic<bool> cancelled = false;
  std::optional<int> interruption;
  auto preparation = std::async(std::launch::async, [&] {
    return PrepareHosts(plan, tree, folder, cancelled,
                        [&](const std::string& line) { output.Say(line); });
  });
  while (preparation.wait_for(std::chrono::milliseconds(20)) != std::future_status::ready) {
    while (const std::optional<int> signal = signals.Next()) {
      if (*signal != SIGCHLD) interruption = signal;
    }
    cancelled = interruption.has_value();
  }
  const std::vector<absl::Status> results = preparation.get();
  for (int site = 0; site < std::ssize(results); ++site) {
    if (!results[site].ok()) fleet.Abandon(site, results[site]);
  }
  return interruption;
}

absl::StatusOr<proto::Outcome> RunJob(const LaunchPlan& plan, const Tree& tree,
                                      const std::string& folder, const Signals& signals,
                                      JobOutput& output, Console& console) {
  const std::string secret = NewToken();
  Network network(secret);
  std::string address;
  if (plan.IsLocal()) {
    ASSIGN_OR_RETURN(const std::vector<std::string> addresses, Resolve(LauncherAddresses(plan)[0]));
    address = addresses.front();
  }
  ASSIGN_OR_RETURN(
      Socket socket,
      Socket::Listen(network, address, 0,
                     {.queue_messages = 2 * static_cast<int>(plan.nodes.size()) + 500}));
  Fleet fleet(plan, tree, secret, std::move(socket));
  if (plan.kind == LauncherKind::kSsh) {
    if (const std::optional<int> signal =
            PrepareSshHosts(plan, tree, folder, signals, output, fleet))
      return InterruptedBy(*signal);
  }
  Supervisor supervisor(plan, folder, network, fleet, output, console, signals);
  const absl::Status checked = CheckHosts(plan, fleet, output, [&] { return supervisor.Poll(); });
  return checked.ok() ? supervisor.Run() : supervisor.own_outcome().value_or(OutcomeOf(checked));
}

}  // namespace

absl::StatusOr<int> Launch(const LaunchPlan& plan) {
  ASSIGN_OR_RETURN(const Tree tree, Tree::Own());
  for (const std::string& warning : plan.warnings)
    std::fprintf(stderr, "[launcher] warning: %s\n", warning.c_str());
  if (plan.dry_run) {
    std::fputs(DescribeLaunch(plan, tree).c_str(), stdout);
    return 0;
  }
  ASSIGN_OR_RETURN(const RunFolderClaim claim, RunFolderClaim::Make(plan.job.out()));
  const Signals signals;
  Console console;
  JobOutput output(plan, LogsFolder(claim.folder()), console);
  const absl::StatusOr<proto::Outcome> result =
      RunJob(plan, tree, claim.folder(), signals, output, console);
  const proto::Outcome outcome = result.ok() ? *result : OutcomeOf(result.status());
  if (output.scheduler_error()) {
    console.Print(Console::Stream::kError, *output.scheduler_error());
  } else if (outcome.exit_status() != 0) {
    output.Say("error: " + outcome.reason(), Console::Stream::kError);
  }
  return outcome.exit_status();
}

}  // namespace lockstep
