#include "scheduler/journal_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <csignal>

#include "absl/time/clock.h"
#include "base/clock.h"
#include "base/text.h"
#include "checkpoint/checkpoint.h"
#include "net/secret.h"

namespace lockstep {
namespace {

constexpr std::string_view kSharedFolder = "/dev/shm/";
constexpr std::string_view kNamePrefix = "lockstep-journal-";

// A scheduler that is killed and never replaced leaves its journal behind.
void RemoveAbandonedJournals() {
  const auto long_ago = std::filesystem::file_time_type::clock::now() - std::chrono::hours(1);
  std::error_code error;
  for (const auto& entry : std::filesystem::directory_iterator(kSharedFolder, error)) {
    if (entry.path().filename().string().starts_with(kNamePrefix) &&
        entry.last_write_time(error) < long_ago)
      std::filesystem::remove(entry.path(), error);
  }
}

}  // namespace

std::optional<std::string> JournalFile::PathFor(const NodeOptions& options) {
  if (options.launched) return Variable("LOCKSTEP_JOURNAL");
  if (options.scheduler_port == 0) return std::nullopt;
  // Another build could not read it.
  const std::string identity = absl::StrCat("journal ", options.secret, " ", options.scheduler_port,
                                            " ", WrittenAt("/proc/self/exe"));
  return absl::StrCat(kSharedFolder, kNamePrefix, Digest(identity).substr(0, 32));
}

absl::StatusOr<JournalFile> JournalFile::Open(const std::string& path, bool is_launchers) {
  if (!is_launchers) RemoveAbandonedJournals();
  Descriptor fd(
      open(path.c_str(), O_RDWR | O_CLOEXEC | (is_launchers ? 0 : O_CREAT | O_NOFOLLOW), 0600));
  struct stat facts = {};
  if (!fd.valid() || fstat(fd.get(), &facts) != 0)
    return SystemFailure("cannot open the scheduler's journal " + path);
  if (facts.st_uid != geteuid())
    return Failure("the scheduler's journal ", path, " belongs to another user");
  return JournalFile(path, is_launchers, std::move(fd));
}

void JournalFile::Remove() const {
  if (!is_launchers_) unlink(path_.c_str());
}

JournalFile::Header JournalFile::ReadHeader() const {
  Header header;
  return pread(fd_.get(), &header, sizeof header, 0) == sizeof header ? header : Header();
}

absl::Status JournalFile::Lock() {
  const Header first = ReadHeader();
  const absl::Time frozen_at = absl::FromUnixNanos(first.frozen_at);
  const absl::Time deadline = std::max(frozen_at, MonotonicNow()) + kTimeForTakeover;
  for (struct flock lock = {.l_type = F_WRLCK}; fcntl(fd_.get(), F_SETLK, &lock) != 0;
       lock = {.l_type = F_WRLCK}) {
    // This kind of lock belongs to a process, so the kernel vouches for the id.
    if (fcntl(fd_.get(), F_GETLK, &lock) != 0)
      return SystemFailure("cannot lock the scheduler's journal " + path_);
    if (lock.l_type == F_UNLCK) continue;
    if (first.begin == first.end || ReadHeader().frozen_at != first.frozen_at)
      return Failure("this job has a scheduler already, with the process id ", lock.l_pid);
    if (MonotonicNow() > deadline)
      return Failure("the frozen scheduler with the process id ", lock.l_pid,
                     " did not end within ", DurationText(kTimeForTakeover));
    if (MonotonicNow() > frozen_at && lock.l_pid > 0) kill(lock.l_pid, SIGKILL);
    absl::SleepFor(absl::Milliseconds(20));
  }
  Publish(ReadHeader()).IgnoreError();  // This one is not frozen.
  return absl::OkStatus();
}

absl::StatusOr<std::string> JournalFile::Read() {
  if (header_.end < header_.begin) return Failure("its journal could not be written");
  std::string bytes(header_.end - header_.begin, '\0');
  if (pread(fd_.get(), bytes.data(), bytes.size(), header_.begin) != std::ssize(bytes))
    return Failure("its journal is cut short");
  return bytes;
}

absl::Status JournalFile::Publish(Header header) {
  header.frozen_at = absl::ToUnixNanos(MonotonicNow() + node_timeout_);
  header_ = header;
  if (pwrite(fd_.get(), &header, sizeof header, 0) == sizeof header) return absl::OkStatus();
  return SystemFailure("cannot write the scheduler's journal " + path_);
}

absl::Status JournalFile::Write(int64_t begin, int64_t offset,
                                std::span<const std::string_view> parts) {
  absl::Status status;
  lseek(fd_.get(), offset, SEEK_SET);
  for (const std::string_view part : parts) {
    if (status.ok()) status = WriteAll(fd_.get(), part, "the scheduler's journal " + path_);
    offset += std::ssize(part);
  }
  status.Update(Publish(status.ok() ? Header{begin, offset} : Header{.end = 0}));
  return status;
}

absl::Status JournalFile::Append(std::span<const std::string_view> parts) {
  return Write(header_.begin, header_.end, parts);
}

// The old bytes count until the new ones are whole, so these go before or behind them.
absl::Status JournalFile::Replace(std::span<const std::string_view> parts) {
  int64_t end = sizeof(Header);
  for (const std::string_view part : parts) end += std::ssize(part);
  const bool fits_before = end <= header_.begin || header_.end <= header_.begin;
  const int64_t begin = fits_before ? static_cast<int64_t>(sizeof(Header)) : header_.end;
  RETURN_IF_ERROR(Write(begin, begin, parts));
  if (fits_before) std::ignore = ftruncate(fd_.get(), end);  // It only frees memory.
  return absl::OkStatus();
}

}  // namespace lockstep
