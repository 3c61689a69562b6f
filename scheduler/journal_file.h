#pragma once

#include <optional>
#include <string>

#include "absl/time/time.h"
#include "base/file.h"
#include "job/environment.h"
#include "net/protocol.h"
#include "scheduler/journal.h"

namespace lockstep {

// A journal in a file in memory: the launcher's, or else one in /dev/shm that is named after the
// job's secret and port. Its lock keeps a job to one scheduler.
class JournalFile : public Journal {
 public:
  // Nothing if the job can have none, since its port is not fixed.
  static std::optional<std::string> PathFor(const NodeOptions& options);
  static absl::StatusOr<JournalFile> Open(const std::string& path, bool is_launchers);

  // Kills a scheduler that has the lock and has not written for its --node_timeout, so that it
  // cannot wake up beside this one. Fails if that one is alive and well.
  absl::Status Lock();
  void set_node_timeout(absl::Duration timeout) { node_timeout_ = timeout; }
  // Empty if nothing has been written.
  absl::StatusOr<std::string> Read();
  absl::Status Replace(std::span<const std::string_view> parts) override;
  absl::Status Append(std::span<const std::string_view> parts) override;
  void Clear() { Publish({}).IgnoreError(); }
  void Remove() const;

 private:
  // At the file's start. It is written after the bytes that it makes count.
  struct Header {
    int64_t begin = sizeof(Header);
    int64_t end = sizeof(Header);  // Less than `begin` if the journal is void.
    // When its writer counts as frozen if nothing follows, in nanoseconds of the monotonic clock.
    int64_t frozen_at = 0;
  };

  JournalFile(std::string path, bool is_launchers, Descriptor fd)
      : path_(std::move(path)), is_launchers_(is_launchers), fd_(std::move(fd)) {}

  Header ReadHeader() const;
  absl::Status Publish(Header header);
  // Writes at `offset`, and makes the journal run from `begin` to the end of that.
  absl::Status Write(int64_t begin, int64_t offset, std::span<const std::string_view> parts);

  std::string path_;
  bool is_launchers_;
  Descriptor fd_;
  Header header_;
  absl::Duration node_timeout_ = kTimeForTakeover;  // Until the job is known.
};

}  // namespace lockstep
