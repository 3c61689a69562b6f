#include "base/file_watch.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>

#include "absl/crc/crc32c.h"
#include "absl/time/time.h"

namespace lockstep {

absl::StatusOr<std::shared_ptr<const FileWatch>> FileWatch::Of(const std::string& path) {
  auto watch = std::make_shared<FileWatch>();
  watch->path_ = path;
  watch->fd_ = Descriptor(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (!watch->fd_.valid()) return SystemFailure("cannot read " + path);
  watch->checked_at_ = watch->written_at_ = watch->WrittenAt();
  ASSIGN_OR_RETURN(watch->sample_, watch->Sample());
  return watch;
}

absl::Status FileWatch::CheckContent() const {
  const int64_t time = WrittenAt();
  if (time == checked_at_) return absl::OkStatus();
  if (const absl::StatusOr<uint32_t> sample = Sample(); !sample.ok() || *sample != sample_)
    return BadInput(path_, " has been overwritten since the job started");
  checked_at_ = time;
  return absl::OkStatus();
}

std::string FileWatch::OpenPath() const { return absl::StrCat("/proc/self/fd/", fd_.get()); }

int64_t FileWatch::WrittenAt() const {
  struct stat info{};
  return fstat(fd_.get(), &info) == 0 ? absl::ToUnixNanos(absl::TimeFromTimespec(info.st_mtim)) : 0;
}

absl::StatusOr<uint32_t> FileWatch::Sample() const {
  constexpr int64_t kBlocks = 64;
  constexpr int64_t kBlockBytes = 4096;
  ASSIGN_OR_RETURN(const RandomAccessFile file, RandomAccessFile::Open(OpenPath()));
  const int64_t last = std::max<int64_t>(0, file.size() - kBlockBytes);
  absl::crc32c_t checksum = absl::ComputeCrc32c(absl::StrCat(file.size()));
  for (int64_t block = 0; block < kBlocks; ++block) {
    ASSIGN_OR_RETURN(const std::string bytes, file.Read(last * block / (kBlocks - 1), kBlockBytes));
    checksum = absl::ExtendCrc32c(checksum, bytes);
  }
  return static_cast<uint32_t>(checksum);
}

}  // namespace lockstep
