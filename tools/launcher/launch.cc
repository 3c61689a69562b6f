#include "tools/launcher/launch.h"

#include <gflags/gflags.h>

#include <cstdio>
#include <future>

#include "absl/time/clock.h"
#include "base/task_queue.h"
#include "base/text.h"
#include "job/job.h"
#include "job/run_folder.h"
#include "net/address.h"
#include "net/secret.h"
#include "protocol/outcome.h"
#include "tools/launcher/background.h"
#include "tools/launcher/folder_keeper.h"
#include "tools/launcher/invitation.h"
#include "tools/launcher/mirroring.h"
#include "tools/launcher/preflight.h"
#include "tools/launcher/ssh.h"
#include "tools/launcher/supervisor.h"

DEFINE_bool(detach, false, "Once the job has started, leave it running without the terminal.");
DEFINE_string(mirror, "", "[HOST:]DIR keeps a second copy of what --resume needs.");
DECLARE_bool(dry_run);

namespace lockstep {
namespace {

// Runs `work` until it is done or a signal other than `ignored` cancels it. Returns that signal.
std::optional<int> RunUntilSignal(const Signals& signals, int ignored,
                                  const std::function<void(const std::atomic<bool>&)>& work) {
  std::atomic<bool> cancelled = false;
  std::optional<int> interruption;
  const auto running = std::async(std::launch::async, [&] { work(cancelled); });
  while (running.wait_for(std::chrono::milliseconds(20)) != std::future_status::ready) {
    while (const std::optional<int> signal = signals.Next()) {
      if (*signal != SIGCHLD && *signal != ignored) interruption = signal;
    }
    cancelled = interruption.has_value();
  }
  return interruption;
}

// Returns the signal that interrupted it, if one did.
std::optional<int> PrepareSshHosts(const LaunchPlan& plan, const Tree& tree,
                                   const std::string& folder, const Signals& signals,
                                   JobOutput& output, Fleet& fleet) {
  std::vector<absl::Status> results;
  const std::optional<int> interruption =
      RunUntilSignal(signals, /*ignored=*/0, [&](const std::atomic<bool>& cancelled) {
        results = PrepareHosts(plan, tree, folder, cancelled,
                               [&](const std::string& line) { output.Say(line); });
      });
  for (int site = 0; site < std::ssize(results); ++site) {
    if (!results[site].ok()) fleet.Abandon(site, results[site]);
  }
  return interruption;
}

proto::Invitation InvitationOf(const LaunchPlan& plan, const std::string& secret) {
  proto::Invitation invitation;
  invitation.set_secret(secret);
  invitation.mutable_flags()->Assign(plan.line.flags.begin(), plan.line.flags.end());
  invitation.mutable_program()->Assign(plan.line.rest.begin(), plan.line.rest.end());
  std::error_code error;
  invitation.set_working_folder(std::filesystem::current_path(error).string());
  invitation.set_is_local(plan.IsLocal());
  invitation.set_host_name(HostName());
  invitation.set_num_shards(plan.job.num_shards());
  invitation.set_scheduler_address(OwnAddress(plan));
  return invitation;
}

std::string ResumeCommand(const LaunchPlan& plan, const Tree& tree, const std::string& folder) {
  std::vector<std::string> words = {tree.Program("lockstep"), "launch"};
  std::ranges::copy_if(plan.line.flags, std::back_inserter(words), [](const std::string& flag) {
    return !flag.starts_with("--out=") && !flag.starts_with("--resume=");
  });
  words.insert(words.end(), {"--out=" + folder, "--resume"});
  if (!plan.line.rest.empty()) words.emplace_back("--");
  words.insert(words.end(), plan.line.rest.begin(), plan.line.rest.end());
  return ShellCommand(words);
}

absl::StatusOr<proto::Outcome> RunJob(LaunchPlan& plan, const Tree& tree, const std::string& folder,
                                      const std::string& secret, const Signals& signals,
                                      JobOutput& output, std::optional<Mirror>& mirror) {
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
  std::optional<Mirroring> mirroring;  // After the fleet, whose end kills all children.
  if (mirror) mirroring.emplace(*mirror, folder, output);
  Supervisor supervisor(plan, folder, network, fleet, output, signals);
  const absl::Status checked = CheckHosts(plan, fleet, output, [&] { return supervisor.Poll(); });
  return checked.ok() ? supervisor.Run() : supervisor.own_outcome().value_or(OutcomeOf(checked));
}

// The scheduler cannot tell of its own death, or of a program that fails after it has finished.
void CorrectStatus(const std::string& folder, const proto::Outcome& outcome) {
  absl::StatusOr<proto::JobStatus> status = ReadJobStatus(folder);
  if (!status.ok() || outcome.exit_status() == 0 || status->outcome().exit_status() != 0) return;
  status->set_state(NameOf(JobState::kFailed));
  *status->mutable_outcome() = outcome;
  WriteJobStatus(folder, *status).IgnoreError();
}

// Returns whether there is a checkpoint worth resuming from, or nothing if the disk does not
// answer.
std::optional<bool> CloseFolder(const std::string& folder, const proto::Outcome& outcome) {
  const auto can_resume = std::make_shared<bool>();
  TaskQueue disk;
  disk.Add([=] {
    WithdrawInvitation(folder);
    CorrectStatus(folder, outcome);
    const bool has_trained = ReadJobStatus(folder).value_or(proto::JobStatus()).step() > 0 ||
                             outcome.exit_status() > 128;
    *can_resume = outcome.exit_status() != 0 && has_trained && HoldsCheckpoint(folder);
  });
  if (!disk.Drain(TimeForLastWrites(outcome.exit_status()))) return std::nullopt;
  return *can_resume;
}

}  // namespace

absl::Status RestoreFromMirror(const CommandLine& line) {
  if (FLAGS_mirror.empty() || FLAGS_dry_run) return absl::OkStatus();
  ASSIGN_OR_RETURN(const proto::Job job, JobFromFlags());
  ASSIGN_OR_RETURN(const Mirror mirror, Mirror::Of(FLAGS_mirror, SshOptions(line, job)));
  if (job.out().empty()) return absl::OkStatus();
  RETURN_IF_ERROR(mirror.CheckIsOutside(job.out()));
  if (!job.resume() && !ResumesIfPossible(line)) return absl::OkStatus();
  absl::StatusOr<bool> has_restored = mirror.Restore(job.out());
  // Without a checkpoint here, all progress hangs on it.
  for (int retries = 3;
       retries > 0 && absl::IsUnavailable(has_restored.status()) && !HoldsCheckpoint(job.out());
       --retries) {
    absl::SleepFor(absl::Seconds(2));
    has_restored = mirror.Restore(job.out());
  }
  if (absl::IsInvalidArgument(has_restored.status())) return has_restored.status();
  if (!has_restored.ok()) {
    std::fprintf(
        stderr, "[launcher] warning: cannot read the mirror %s: %s; only what --out holds counts\n",
        Printable(mirror.name()).c_str(), Printable(has_restored.status().message()).c_str());
  } else if (*has_restored) {
    std::printf("[launcher] Fetched the latest checkpoint from the mirror %s\n",
                Printable(mirror.name()).c_str());
    std::fflush(stdout);
  }
  return absl::OkStatus();
}

absl::StatusOr<int> Launch(LaunchPlan plan) {
  ASSIGN_OR_RETURN(const Tree tree, Tree::Own());
  for (const std::string& warning : plan.warnings)
    std::fprintf(stderr, "[launcher] warning: %s\n", warning.c_str());
  if (plan.dry_run) {
    std::fputs(DescribeLaunch(plan, tree).c_str(), stdout);
    return 0;
  }
  std::optional<Mirror> mirror;
  if (!FLAGS_mirror.empty()) {
    ASSIGN_OR_RETURN(mirror, Mirror::Of(FLAGS_mirror, plan.ssh_options));
  }
  const auto claim = plan.invitation ? nullptr : std::make_shared<RunFolderClaim>();
  if (claim) {
    ASSIGN_OR_RETURN(*claim, RunFolderClaim::Make(plan.job.out(), plan.job.resume()));
  }
  const std::string folder = claim ? claim->folder() : plan.job.out();
  if (FLAGS_detach) {
    ASSIGN_OR_RETURN(const std::optional<int> parents_status, Detach(folder));
    if (parents_status) return *parents_status;
  }
  const Signals signals;
  const std::string secret = plan.invitation ? plan.invitation->secret() : NewToken();
  if (claim) {
    claim->NoteOwner();
    if (!plan.job.resume()) Mirror::BeginNewRun(folder);
    PostInvitation(folder, InvitationOf(plan, secret));
  }
  JobOutput output(plan, folder);
  if (claim && !mirror && Mirror::WasKeptFor(folder))
    output.Say(
        "warning: this run has had a mirror, which falls behind unless --mirror is given again",
        Console::Stream::kError);
  std::optional<FolderKeeper> keeper;
  if (claim) keeper.emplace(claim, InvitationOf(plan, secret), output);
  const absl::StatusOr<proto::Outcome> result =
      RunJob(plan, tree, folder, secret, signals, output, mirror);
  keeper.reset();
  const proto::Outcome outcome = result.ok() ? *result : OutcomeOf(result.status());
  const std::optional<bool> can_resume = claim ? CloseFolder(folder, outcome) : false;
  // SIGTERM is when the copy is needed most.
  if (mirror && can_resume.has_value())
    RunUntilSignal(signals, /*ignored=*/SIGTERM, [&](const std::atomic<bool>& cancelled) {
      Mirroring::CopyOnceMore(*mirror, folder, output, cancelled);
    });
  if (can_resume.value_or(false)) output.Say("To resume: " + ResumeCommand(plan, tree, folder));
  output.Close(outcome);
  return outcome.exit_status();
}

}  // namespace lockstep
