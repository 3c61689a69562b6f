// The scheduler's program: it starts a job, or takes one over from a scheduler that was lost.

#include <unistd.h>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "base/clock.h"
#include "job/fields.h"
#include "job/job.h"
#include "job/resume.h"
#include "net/address.h"
#include "protocol/starting_weights.h"
#include "scheduler/driver.h"
#include "scheduler/journal_file.h"

namespace lockstep {
namespace {

std::string OwnLogPath(const std::string& folder) { return LogsFolder(folder) + "/scheduler.log"; }

LogCount LinesInOwnLog(const std::string& folder) {
  LogCount count;
  const Bytes log = MapFile(OwnLogPath(folder)).value_or(Bytes());
  for (const std::string_view line : absl::StrSplit(log.view(), '\n')) count.Add(line);
  ReleasePages(log);
  return count;
}

// Makes `job` that of the last checkpoint in its folder, with the flags that it was given.
absl::StatusOr<std::vector<std::string>> Resume(int num_workers, proto::Job& job, JobFiles& files) {
  FoundCheckpoint found = OpenLatestCheckpoint(job.out());
  ASSIGN_OR_RETURN(files.resumed, std::move(found.checkpoint));
  ASSIGN_OR_RETURN(ResumedJob resumed, ResumeJob(files.resumed->manifest.job(), job, num_workers));
  resumed.job.set_trace(job.trace());
  job = std::move(resumed.job);
  if (!files.resumed->manifest.has_script_state())
    files.metrics = ReadFile(MetricsPath(job.out()), 1 << 30).value_or("");
  files.changes = std::move(resumed.changes);
  if (!job.init_from().empty() && files.resumed->manifest.files().empty())
    found.warnings.push_back(
        absl::StrCat("the checkpoint of step 0 holds no weights, so the job starts over from ",
                     job.init_from(), " as that file is now"));
  return std::move(found.warnings);
}

absl::Status ReadModelFiles(const proto::Job& job, JobFiles& files) {
  if (!job.init_from().empty() && !files.has_weights()) {
    files.starting_weights_written_at = WrittenAt(job.init_from());
    ASSIGN_OR_RETURN(files.starting_weights, ReadWeightsFile(job.init_from()));
    ASSIGN_OR_RETURN(const auto description, ReadDescription(job.init_from()));
    files.starting_description = description.value_or(proto::Description());
  }
  if (Exists(job.model()) && !IsFolder(job.model())) {
    ASSIGN_OR_RETURN(files.model_text, ReadFile(job.model(), kMaxModelFileBytes));
  }
  return absl::OkStatus();
}

class Program {
 public:
  explicit Program(const NodeOptions& options) : options_(options), network_(options.secret) {}
  Program(const Program&) = delete;

  absl::StatusOr<int> Run() {
    RETURN_IF_ERROR(OpenJournal());
    ASSIGN_OR_RETURN(const bool takes_over, InContext("cannot take over", FindJobToTakeOver()));
    absl::StatusOr<int> exit_status = takes_over ? TakeOver() : Start();
    if (journal_ && (exit_status.ok() || !takes_over)) journal_->Remove();
    return exit_status;
  }

 private:
  absl::Status OpenJournal() {
    const std::optional<std::string> path = JournalFile::PathFor(options_);
    if (!path) return absl::OkStatus();
    absl::StatusOr<JournalFile> journal = JournalFile::Open(*path, options_.launched);
    if (journal.ok()) return journal_.emplace(*std::move(journal)).Lock();
    warnings_.push_back(absl::StrCat(journal.status().message(), "; no scheduler can take over"));
    return loss_.empty() ? absl::OkStatus() : InContext("cannot take over", journal.status());
  }

  // Leaves the job in `core_`, if there is one.
  absl::StatusOr<bool> FindJobToTakeOver() {
    if (!journal_) return false;
    const absl::StatusOr<std::string> bytes = journal_->Read();
    if (bytes.ok() && bytes->empty()) return false;
    absl::StatusOr<std::unique_ptr<DurableCore>> core =
        bytes.ok() ? DurableCore::Restore(*bytes) : bytes.status();
    if (options_.launched) RETURN_IF_ERROR(core.status());
    if (core.ok()) {
      core_ = *std::move(core);
      RETURN_IF_ERROR(Listen(core_->origin().port, /*patience=*/kTimeForTakeover / 2));
      if (options_.launched || AwaitOldNodes()) return true;
    } else {
      warnings_.push_back(absl::StrCat("cannot take over from the last scheduler on this port: ",
                                       core.status().message()));
    }
    journal_->Clear();
    return false;
  }

  absl::Status Listen(int port, absl::Duration patience) {
    if (IsLoopback(options_.scheduler_host)) {
      ASSIGN_OR_RETURN(const std::vector<std::string> addresses, Resolve(options_.scheduler_host));
      address_ = addresses.front();
    }
    for (const absl::Time deadline = MonotonicNow() + patience; !socket_;) {
      absl::StatusOr<Socket> socket =
          Socket::Listen(network_, address_, port, {.queue_messages = 1 << 14});
      if (socket.ok()) {
        socket_ = *std::move(socket);
      } else if (MonotonicNow() >= deadline) {
        return socket.status();
      } else {
        absl::SleepFor(absl::Milliseconds(20));
      }
    }
    return absl::OkStatus();
  }

  // Without a launcher, only the nodes can tell whether the journal's job still runs. New ones that
  // come in place of lost ones must wait until those are known to be lost.
  bool AwaitOldNodes() {
    constexpr size_t kMostFrames = 1 << 16;
    absent_ = core_->Peers();
    const size_t all = absent_.size();
    const absl::Time deadline = MonotonicNow() + 2 * kTimeToReconnect;
    while (!absent_.empty() && MonotonicNow() < deadline && early_.size() < kMostFrames) {
      if (std::optional<Frame> frame = socket_->ReceiveFrame()) {
        std::erase(absent_, frame->peer);
        early_.push_back(*std::move(frame));
      } else {
        Socket::Wait({{&*socket_}}, {}, deadline - MonotonicNow());
      }
    }
    if (early_.size() == kMostFrames || absent_.size() < all) return true;
    absent_.clear();
    return false;
  }

  absl::Status CheckIsSameJob() const {
    const DurableCore::Origin& origin = core_->origin();
    for (const std::string& flag : options_.job.given()) {
      if (flag == "resume" || flag == "out" || flag.ends_with("_timeout") ||
          FieldText(options_.job, flag) == FieldText(origin.flags, flag))
        continue;
      return BadInput("cannot take over the job that runs on this port with --", flag, "=",
                      FieldText(options_.job, flag), ", since it was started with ",
                      Quoted(FieldText(origin.flags, flag)));
    }
    if (chdir(origin.working_folder.c_str()) == 0) return absl::OkStatus();
    return SystemFailure("cannot take over in the job's working folder " + origin.working_folder);
  }

  absl::StatusOr<int> TakeOver() {
    const std::string folder = core_->core().job().out();
    LogCount shown;
    if (options_.launched) {
      std::ignore = absl::SimpleAtoi(Variable("LOCKSTEP_NOTES_SHOWN"), &shown.notes);
      std::ignore = absl::SimpleAtoi(Variable("LOCKSTEP_PROBLEMS_SHOWN"), &shown.problems);
    } else {
      RETURN_IF_ERROR(CheckIsSameJob());
      // A process that has been killed lets go of its locks one by one.
      for (const absl::Time deadline = MonotonicNow() + kTimeForTakeover / 2;
           RunFolderClaim::IsHeld(folder) && MonotonicNow() < deadline;)
        absl::SleepFor(absl::Milliseconds(20));
      RETURN_IF_ERROR(Claim(folder, /*resume=*/true));
      shown = LinesInOwnLog(folder);
      shown.notes -= core_->origin().earlier_lines.notes;
      shown.problems -= core_->origin().earlier_lines.problems;
      if (WasGiven(options_.job, "out") && options_.job.out() != folder)
        warnings_.push_back("the job's results still go to " + folder + ", whatever --out says");
    }
    ASSIGN_OR_RETURN(carrier_, Carrier::Listen(options_.secret, address_, options_.weights_port,
                                               core_->core().takeovers() + 1));
    core_->TakeOver(loss_.empty() ? "was lost, and has been started again" : loss_, shown,
                    carrier_->port(), MonotonicNow(), absl::Now());
    return Drive();
  }

  absl::StatusOr<int> Start() {
    proto::Job job = options_.job;
    JobFiles files;
    if (!loss_.empty()) warnings_.push_back("the scheduler " + loss_);
    if (job.resume()) {
      RETURN_IF_ERROR(LatestManifest(job.out()).status());
      if (!options_.launched) RETURN_IF_ERROR(Claim(job.out(), /*resume=*/true));
      ASSIGN_OR_RETURN(const std::vector<std::string> damage,
                       Resume(options_.num_workers, job, files));
      warnings_.insert(warnings_.end(), damage.begin(), damage.end());
    } else {
      RETURN_IF_ERROR(FitToWorkers(options_.num_workers, job));
    }
    RETURN_IF_ERROR(ReadModelFiles(job, files));
    RETURN_IF_ERROR(Listen(options_.scheduler_port, absl::ZeroDuration()));
    std::error_code error;
    DurableCore::Origin origin = {options_.job,
                                  options_.num_workers,
                                  options_.num_servers,
                                  socket_->port(),
                                  std::filesystem::current_path(error),
                                  MonotonicNow()};
    ASSIGN_OR_RETURN(carrier_, Carrier::Listen(options_.secret, address_, options_.weights_port,
                                               /*takeovers=*/0));
    origin.cargo_port = carrier_->port();
    if (!options_.launched) {
      if (!claim_) RETURN_IF_ERROR(Claim(job.out(), /*resume=*/false));
      job.set_out(claim_->folder());
      origin.earlier_lines = LinesInOwnLog(job.out());
    }
    core_ = std::make_unique<DurableCore>(std::move(origin), std::move(job), std::move(files));
    return Drive();
  }

  absl::Status Claim(const std::string& folder, bool resume) {
    ASSIGN_OR_RETURN(claim_, RunFolderClaim::Make(folder, resume));
    claim_->NoteOwner();
    return absl::OkStatus();
  }

  absl::StatusOr<int> Drive() {
    const std::string folder = core_->core().job().out();
    std::optional<AppendFile> log_file;
    if (claim_) {
      ASSIGN_OR_RETURN(log_file, AppendFile::Open(OwnLogPath(folder)));
    }
    const bool has_peers = !core_->Peers().empty();
    if (journal_) {
      journal_->set_node_timeout(NodeTimeout(core_->core().job()));
      core_->KeepIn(*journal_);
    }
    Driver driver(*core_, *std::move(socket_), std::move(carrier_), std::move(log_file));
    // The launcher finds the port there.
    if (!has_peers) RETURN_IF_ERROR(WriteJobStatus(folder, driver.Status()));
    for (std::string& warning : warnings_) driver.On(DurableCore::Warning{std::move(warning)});
    for (std::string& peer : absent_) driver.On(DurableCore::PeerGone{std::move(peer)});
    for (Frame& frame : std::exchange(early_, {})) driver.On(std::move(frame));
    return driver.Run(signals_);
  }

  const NodeOptions& options_;
  // From a launcher that has started this one in another's place: "was lost (...) ...".
  const std::string loss_ = Variable("LOCKSTEP_SCHEDULER_LOSS");
  const Signals signals_;
  Network network_;
  std::optional<JournalFile> journal_;
  std::optional<RunFolderClaim> claim_;
  std::string address_;  // To listen at. Empty for every interface.
  std::optional<Socket> socket_;
  std::unique_ptr<Carrier> carrier_;
  std::unique_ptr<DurableCore> core_;
  std::vector<std::string> warnings_;
  std::vector<Frame> early_;         // They have come before it was known which job this is.
  std::vector<std::string> absent_;  // The job's nodes from which none has.
};

absl::StatusOr<int> RunScheduler(const NodeOptions& options) { return Program(options).Run(); }

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) {
  return lockstep::NodeMain("scheduler", argc, argv, lockstep::RunScheduler);
}
