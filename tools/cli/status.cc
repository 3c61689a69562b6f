#include <gflags/gflags.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdio>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/text.h"
#include "job/run_folder.h"
#include "tools/cli/commands.h"
#include "tools/cli/stacks.h"
#include "tools/cli/table.h"
#include "tools/launcher/background.h"

DEFINE_bool(json, false, "Print one JSON object.");
DEFINE_bool(stacks, false, "Also print where the threads of each Python worker stand.");

namespace lockstep {
namespace {

constexpr double kSuspiciousSeconds = 2;

// The scheduler writes its status a few times a second.
double AgeOfStatus(const std::string& folder) {
  std::error_code error;
  const auto written = std::filesystem::last_write_time(folder + "/status.json", error);
  return error ? 0
               : std::chrono::duration<double>(std::chrono::file_clock::now() - written).count();
}

std::string Headline(const proto::JobStatus& status) {
  if (status.has_outcome()) {
    const bool was_stopped = std::ranges::count(std::array{SIGHUP, SIGINT, SIGTERM},
                                                status.outcome().exit_status() - 128) > 0;
    return absl::StrCat(was_stopped ? "stopped" : status.state(), " at step ", status.step(), ": ",
                        status.outcome().reason());
  }
  if (status.total_steps() == 0) return status.state();
  return absl::StrFormat("%s: epoch %d of %d, step %d of %d, %.0f samples/s%s", status.state(),
                         status.epoch(), status.num_epochs(), status.step(), status.total_steps(),
                         status.samples_per_second(),
                         status.has_seconds_left()
                             ? ", " + DurationText(absl::Seconds(status.seconds_left())) + " left"
                             : "");
}

std::vector<std::string> Row(const proto::JobStatus::Node& node) {
  const auto seconds = [](bool known, double value) {
    return known ? absl::StrFormat("%.1f s", value) : "";
  };
  const bool is_worker = node.name().starts_with("worker");
  return {node.name(),
          node.host(),
          node.silent_seconds() > kSuspiciousSeconds
              ? "silent for " + DurationText(absl::Seconds(node.silent_seconds()))
              : node.state(),
          absl::StrCat(node.pid()),
          absl::StrCat(node.step()),
          is_worker ? absl::StrFormat("%.0f", node.samples_per_second()) : "",
          seconds(is_worker, node.data_seconds()),
          seconds(node.has_compute_seconds(), node.compute_seconds()),
          seconds(node.has_waiting_seconds(), node.waiting_seconds()),
          node.peak_memory_bytes() > 0 ? BytesText(node.peak_memory_bytes()) : "",
          absl::StrJoin(node.waiting_for(), ", ")};
}

}  // namespace

absl::StatusOr<int> StatusCommand(const CommandLine& line) {
  if (line.rest.size() != 1) return BadInput("give one run's folder: lockstep status DIR");
  if (FLAGS_json && FLAGS_stacks) return BadInput("give --json or --stacks, not both");
  const bool is_live =
      RunFolderClaim::IsHeld(line.rest[0]);  // First, or a job that ends just now would look lost.
  absl::StatusOr<proto::JobStatus> status = ReadJobStatus(line.rest[0]);
  if (!status.ok() && is_live) status.emplace().set_state(NameOf(JobState::kStarting));
  RETURN_IF_ERROR(status.status());
  if (!is_live && !status->has_outcome()) {
    status->set_state(NameOf(JobState::kFailed));
    status->mutable_outcome()->set_exit_status(kExitFailed);
    status->mutable_outcome()->set_reason(
        "the scheduler ended without a word, and none has taken over; this is the last that it "
        "knew");
  }
  if (const auto problem = ReadFile(MirrorProblemPath(line.rest[0]), 1 << 16); problem.ok())
    status->set_mirror_problem(*problem);
  const double age = AgeOfStatus(line.rest[0]);
  const bool is_stale =
      !status->has_outcome() && !status->nodes().empty() && age > kSuspiciousSeconds;
  if (is_stale) status->mutable_nodes(0)->set_silent_seconds(age);
  if (FLAGS_json) {
    std::puts(JobStatusJson(*status).c_str());
    return 0;
  }
  std::vector<std::vector<std::string>> rows = {{"node", "host", "state", "pid", "step",
                                                 "samples/s", "data", "compute", "waiting",
                                                 "memory", "waits for"}};
  std::string remarks =
      status->has_checkpoint_step()
          ? absl::StrCat("The last checkpoint is that of step ", status->checkpoint_step(), "\n")
          : "";
  if (is_stale)
    absl::StrAppend(&remarks, "All of this is ", DurationText(absl::Seconds(age)),
                    " old: the scheduler is frozen, or its disk is stalled\n");
  if (LauncherWasLost(line.rest[0])) remarks += "The job has ended since the launcher was lost\n";
  if (status->has_mirror_problem())
    absl::StrAppend(&remarks,
                    "The last copy to the mirror has failed: ", Printable(status->mirror_problem()),
                    "\n");
  for (const proto::JobStatus::Node& node : status->nodes()) {
    rows.push_back(Row(node));
    if (node.has_call())
      absl::StrAppend(&remarks, node.name(),
                      node.has_torch_rank() ? absl::StrCat(" (rank ", node.torch_rank(), ")") : "",
                      " is in ", Printable(node.call()), "\n");
    if (node.restarts() > 0)
      absl::StrAppend(&remarks, node.name(), " has had ", Count(node.restarts(), "restart"), "\n");
    if (node.dropped_messages() + node.refused_connections() == 0) continue;
    absl::StrAppend(&remarks, node.name(), " has dropped ",
                    Count(node.dropped_messages(), "message"), " and refused ",
                    Count(node.refused_connections(), "connection"), "\n");
  }
  if (FLAGS_stacks) {
    ASSIGN_OR_RETURN(const std::string stacks, StacksOfWorkers(line.rest[0], *status));
    remarks += stacks;
  }
  std::printf("%s\n\n%s%s", Printable(Headline(*status)).c_str(), Table(rows, {3, 10}).c_str(),
              remarks.c_str());
  return 0;
}

}  // namespace lockstep
