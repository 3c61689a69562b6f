#include "job/run_folder.h"

#include <fcntl.h>
#include <google/protobuf/json/json.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "base/host.h"
#include "base/text.h"

namespace lockstep {
namespace {

std::string LockPath(const std::string& folder) { return LogsFolder(folder) + "/.lock"; }
std::string OwnerPath(const std::string& folder) { return LogsFolder(folder) + "/.owner"; }
std::string StatusPath(const std::string& folder) { return folder + "/status.json"; }

absl::StatusOr<std::string> MakeNewFolder() {
  RETURN_IF_ERROR(MakeFolders("runs"));
  const std::string stem =
      absl::FormatTime("runs/%Y%m%d-%H%M%S", absl::Now(), absl::LocalTimeZone());
  for (int number = 1;; ++number) {
    std::string folder = number == 1 ? stem : absl::StrCat(stem, "-", number);
    if (mkdir(folder.c_str(), 0777) == 0) return folder;
    if (errno != EEXIST) return SystemFailure("cannot make the folder " + folder);
  }
}

bool HoldsResults(const std::string& folder) {
  std::error_code error;
  for (const auto& entry : std::filesystem::directory_iterator(folder, error)) {
    if (entry.path().filename().string().starts_with(kEventsFilePrefix)) return true;
  }
  // The checkpoint of step 0 holds nothing that training has made.
  for (const auto& entry : std::filesystem::directory_iterator(CheckpointsFolder(folder), error)) {
    if (Exists(ModelPath(entry.path()))) return true;
  }
  return Exists(MetricsPath(folder)) || Exists(ModelPath(folder));
}

absl::Status AsBadOut(const absl::Status& status) {
  return status.ok() ? status : BadInput("--out: ", status.message());
}

}  // namespace

absl::StatusOr<RunFolderClaim> RunFolderClaim::Make(const std::string& out, bool resume) {
  const absl::StatusOr<std::string> folder = out.empty() ? MakeNewFolder() : out;
  RETURN_IF_ERROR(AsBadOut(folder.status()));
  if (!resume && HoldsResults(*folder)) {
    return BadInput("--out=", *folder, " holds another run",
                    IsHeld(*folder) ? ", which is under way; choose another folder"
                                    : "; choose another folder, or go on with --resume");
  }
  RunFolderClaim claim;
  claim.folder_ = *folder;
  RETURN_IF_ERROR(claim.Lock());
  unlink(StatusPath(*folder).c_str());
  unlink(MirrorProblemPath(*folder).c_str());
  return claim;
}

absl::Status RunFolderClaim::Lock() {
  RETURN_IF_ERROR(AsBadOut(MakeFolders(LogsFolder(folder_))));
  lock_ = Descriptor(open(LockPath(folder_).c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
  if (!lock_.valid()) return AsBadOut(SystemFailure("cannot write in " + folder_));
  // Other errors mean a file system without locks, which is no reason to refuse the job.
  struct flock whole = {.l_type = F_WRLCK};
  if (fcntl(lock_.get(), F_OFD_SETLK, &whole) != 0 && (errno == EAGAIN || errno == EACCES)) {
    return BadInput("--out=", folder_,
                    " holds another run, which is under way; choose another folder");
  }
  return absl::OkStatus();
}

bool RunFolderClaim::Renew() {
  if (Exists(LockPath(folder_)) || !Lock().ok()) return false;
  NoteOwner();
  return true;
}

bool RunFolderClaim::IsHeld(const std::string& folder) {
  const Descriptor lock(open(LockPath(folder).c_str(), O_RDONLY | O_CLOEXEC));
  struct flock whole = {.l_type = F_RDLCK};
  return lock.valid() && (fcntl(lock.get(), F_OFD_GETLK, &whole) != 0 || whole.l_type != F_UNLCK);
}

// Unlike the claim's lock, this kind belongs to a process, so the kernel vouches for the id.
void RunFolderClaim::NoteOwner() {
  owner_lock_ =
      Descriptor(open(OwnerPath(folder_).c_str(), O_RDWR | O_CREAT | O_TRUNC | O_CLOEXEC, 0666));
  WriteAll(owner_lock_.get(), HostName(), "").IgnoreError();
  struct flock whole = {.l_type = F_WRLCK};
  fcntl(owner_lock_.get(), F_SETLK, &whole);
}

absl::StatusOr<pid_t> RunFolderClaim::OwnerOf(const std::string& folder) {
  if (!IsHeld(folder)) return BadInput("no job is running in ", folder);
  const std::string host = ReadFile(OwnerPath(folder), 1024).value_or("");
  if (!host.empty() && host != HostName())
    return BadInput("run this on ", Printable(host), ", where the job was started");
  const Descriptor lock(open(OwnerPath(folder).c_str(), O_RDONLY | O_CLOEXEC));
  struct flock whole = {.l_type = F_RDLCK};
  if (fcntl(lock.get(), F_GETLK, &whole) != 0 || whole.l_type == F_UNLCK || whole.l_pid <= 0)
    return Failure("cannot tell which process runs the job in ", folder,
                   "; send SIGTERM to its launcher");
  return whole.l_pid;
}

bool HoldsCheckpoint(const std::string& folder) {
  std::error_code error;
  for (const auto& entry : std::filesystem::directory_iterator(CheckpointsFolder(folder), error)) {
    if (entry.path().filename().string().starts_with(kCheckpointPrefix)) return true;
  }
  return false;
}

void LogCount::Add(std::string_view line) {
  constexpr std::string_view kTime = "00:00:00 ";
  const auto fits = [](char c, char like) {
    return like == '0' ? absl::ascii_isdigit(c) : c == like;
  };
  if (!std::ranges::equal(line.substr(0, kTime.size()), kTime, fits)) return;
  line.remove_prefix(kTime.size());
  ++(line.starts_with("warning: ") || line.starts_with("error: ") ? problems : notes);
}

std::string_view NameOf(JobState state) {
  constexpr std::array kNames = {"starting",     "training", "validating", "recovering", "saving",
                                 "serving keys", "running",  "finished",   "failed"};
  return kNames[static_cast<size_t>(state)];
}

std::string JobStatusJson(const proto::JobStatus& status) {
  google::protobuf::json::PrintOptions options;
  options.preserve_proto_field_names = true;
  options.always_print_fields_with_no_presence = true;
  options.unquote_int64_if_possible = true;
  std::string json;
  google::protobuf::json::MessageToJsonString(status, &json, options).IgnoreError();
  return json;
}

absl::Status WriteJobStatus(const std::string& folder, const proto::JobStatus& status) {
  return ReplaceFile(StatusPath(folder), {{JobStatusJson(status), "\n"}}, Durability::kCached);
}

absl::StatusOr<proto::JobStatus> ReadJobStatus(const std::string& folder) {
  if (!Exists(StatusPath(folder)))
    return BadInput(folder, " is not a run's folder: it has no status.json");
  ASSIGN_OR_RETURN(const std::string json, ReadFile(StatusPath(folder), 64 << 20));
  proto::JobStatus status;
  if (!google::protobuf::json::JsonStringToMessage(json, &status, {.ignore_unknown_fields = true})
           .ok()) {
    return BadInput(StatusPath(folder), " is damaged");
  }
  return status;
}

std::string ProgressLine(const proto::JobStatus& status) {
  constexpr int kBarColumns = 20;
  const auto is = [&](JobState state) { return status.state() == NameOf(state); };
  if (status.total_steps() <= 0 || !(is(JobState::kTraining) || is(JobState::kValidating)))
    return "";
  const double done = std::clamp(
      static_cast<double>(status.step()) / static_cast<double>(status.total_steps()), 0.0, 1.0);
  std::string bar(static_cast<size_t>(done * kBarColumns), '#');
  bar.resize(kBarColumns, '-');
  return absl::StrFormat(
      "[%s] %3.0f%%  epoch %d  %.0f samples/s  %s left", bar, 100 * done, status.epoch(),
      status.samples_per_second(),
      status.has_seconds_left() ? DurationText(absl::Seconds(status.seconds_left())) : "?");
}

}  // namespace lockstep
