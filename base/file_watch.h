#pragma once

#include <atomic>
#include <memory>
#include <string>

#include "base/file.h"

namespace lockstep {

// Notices that a file which is mapped, or kept open, is written to. A file that is renamed into its
// place does not count, since readers keep the old one. Thread-safe.
class FileWatch {
 public:
  static absl::StatusOr<std::shared_ptr<const FileWatch>> Of(const std::string& path);

  // Whether nobody has written to it, or set its time.
  bool IsUntouched() const { return WrittenAt() == written_at_; }
  // Fails if it has been touched, and its size or one of some blocks from all over it differs.
  absl::Status CheckContent() const;

 private:
  std::string OpenPath() const;
  int64_t WrittenAt() const;
  absl::StatusOr<uint32_t> Sample() const;

  std::string path_;
  Descriptor fd_;
  int64_t written_at_ = 0;
  uint32_t sample_ = 0;
  mutable std::atomic<int64_t> checked_at_ = 0;  // The file's time when its sample last agreed.
};

}  // namespace lockstep
