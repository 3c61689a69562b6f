#include "tools/launcher/background.h"

#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>

#include "absl/functional/function_ref.h"
#include "absl/time/clock.h"
#include "base/clock.h"
#include "base/text.h"
#include "job/run_folder.h"
#include "net/protocol.h"
#include "tools/launcher/process.h"

namespace lockstep {
namespace {

// Copies what is added to a file to standard output. The file need not exist yet.
class Tail {
 public:
  explicit Tail(std::string path) : path_(std::move(path)) {}

  void SkipToEnd() {
    if (const auto file = RandomAccessFile::Open(path_); file.ok()) offset_ = file->size();
  }

  // The job's own deadlines bound the wait.
  absl::Status PrintUntil(absl::FunctionRef<bool()> is_over) {
    while (!is_over()) {
      RETURN_IF_ERROR(PrintNews());
      absl::SleepFor(absl::Milliseconds(50));
    }
    return PrintNews();
  }

 private:
  absl::Status PrintNews() {
    if (!Exists(path_)) return absl::OkStatus();
    ASSIGN_OR_RETURN(const RandomAccessFile file, RandomAccessFile::Open(path_));
    while (offset_ < file.size()) {
      ASSIGN_OR_RETURN(const std::string text, file.Read(offset_, 1 << 16));
      RETURN_IF_ERROR(WriteAll(STDOUT_FILENO, text, "standard output"));
      offset_ += std::ssize(text);
    }
    return absl::OkStatus();
  }

  const std::string path_;
  int64_t offset_ = 0;
};

// A scheduler that was started by hand has only its own.
std::string LogOf(const std::string& folder) {
  const std::string own = LogsFolder(folder) + "/scheduler.log";
  return !Exists(JobLogPath(folder)) && Exists(own) && !Exists(folder + "/.invitation")
             ? own
             : JobLogPath(folder);
}

// A program that does not train through Lockstep gives no sign that it has got past its imports.
bool IsUnderWay(const std::string& folder, std::optional<absl::Time>& running_since) {
  constexpr absl::Duration kTimeToFail = absl::Seconds(15);
  const absl::StatusOr<proto::JobStatus> status = ReadJobStatus(folder);
  if (!status.ok() || status->has_outcome() || status->state() == NameOf(JobState::kStarting))
    return false;
  if (!running_since) running_since = MonotonicNow();
  return status->state() != NameOf(JobState::kRunning) ||
         MonotonicNow() - *running_since > kTimeToFail;
}

// For a moment nobody holds the folder of a job that runs: after it has been deleted, and without a
// launcher between two schedulers.
void AwaitOwner(const std::string& folder) {
  const absl::StatusOr<proto::JobStatus> status = ReadJobStatus(folder);
  if (status.ok() && status->has_outcome()) return;
  const absl::Time deadline = MonotonicNow() + (status.ok() ? kTimeForTakeover : absl::Seconds(2));
  while (!RunFolderClaim::IsHeld(folder) && MonotonicNow() < deadline)
    absl::SleepFor(absl::Milliseconds(100));
}

}  // namespace

absl::StatusOr<std::optional<int>> Detach(const std::string& folder) {
  Tail tail(JobLogPath(folder));
  tail.SkipToEnd();
  const pid_t child = fork();
  if (child < 0) return SystemFailure("cannot detach");
  if (child == 0) {
    setsid();
    const Descriptor nothing(open("/dev/null", O_RDWR | O_CLOEXEC));
    for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO})
      dup2(nothing.get(), stream);
    return std::nullopt;
  }
  std::optional<proto::Outcome> outcome;
  std::optional<absl::Time> running_since;
  RETURN_IF_ERROR(tail.PrintUntil([&] {
    if (int status = 0; waitpid(child, &status, WNOHANG) == child) outcome = OutcomeOfWait(status);
    return outcome || IsUnderWay(folder, running_since);
  }));
  if (outcome) return outcome->exit_status();
  const std::string name = Printable(ShellQuoted(folder));
  std::printf(
      "[launcher] The job goes on in the background: `lockstep logs %s` follows it, and `lockstep "
      "stop %s` ends it\n",
      name.c_str(), name.c_str());
  return 0;
}

// A launcher that ends by itself takes its invitation away.
bool LauncherWasLost(const std::string& folder) {
  return !RunFolderClaim::IsHeld(folder) && Exists(folder + "/.invitation");
}

absl::Status FollowLog(const std::string& folder) {
  if (!IsFolder(LogsFolder(folder)))
    return BadInput(folder, " is not a run's folder: it has no logs");
  std::signal(SIGPIPE, SIG_DFL);  // As into `head`.
  RETURN_IF_ERROR(Tail(LogOf(folder)).PrintUntil([&] { return !RunFolderClaim::IsHeld(folder); }));
  if (LauncherWasLost(folder))
    std::fputs("The log ends here, since the launcher was lost\n", stderr);
  return absl::OkStatus();
}

absl::Status StopJob(const std::string& folder) {
  AwaitOwner(folder);
  Tail tail(LogOf(folder));
  tail.SkipToEnd();
  ASSIGN_OR_RETURN(const pid_t owner, RunFolderClaim::OwnerOf(folder));
  if (kill(owner, SIGTERM) != 0) return SystemFailure("cannot stop the job in " + folder);
  return tail.PrintUntil([&] { return !RunFolderClaim::IsHeld(folder); });
}

}  // namespace lockstep
