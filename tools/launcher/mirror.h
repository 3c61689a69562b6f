#pragma once

#include <atomic>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/status.h"
#include "tools/launcher/hosts_file.h"

namespace lockstep {

// A second copy of a run's folder, less its logs, here or on a host that ssh reaches. It belongs to
// one thread at a time. The file .run-id in both folders keeps one run from overwriting another's.
class Mirror {
 public:
  // `place` is "[HOST:]DIR".
  static absl::StatusOr<Mirror> Of(const std::string& place, std::vector<std::string> ssh_options);

  // A run that starts afresh in a folder must not pass for the one that was there before.
  static void BeginNewRun(const std::string& run_folder);

  static bool WasKeptFor(const std::string& run_folder);

  const std::string& name() const { return name_; }
  absl::Status CheckIsOutside(const std::string& run_folder) const;

  // Copies the mirror to `run_folder` if it has gone on from that folder's results, or the folder
  // has no checkpoint that is whole. Returns whether it did.
  absl::StatusOr<bool> Restore(const std::string& run_folder) const;

  // Whether the run's latest checkpoint has yet to be copied.
  bool IsBehind(const std::string& run_folder) const;
  // Copies that checkpoint, and the run's other files that have changed.
  absl::Status Update(const std::string& run_folder, const std::atomic<bool>& cancelled);

 private:
  using Versions = std::map<std::filesystem::path, std::filesystem::file_time_type>;

  std::string ShellLine(const std::string& script) const;  // That runs it on the mirror's host.
  // Links or copies the files to send into `snapshot`, where the job leaves them alone. Returns
  // their size.
  absl::StatusOr<int64_t> TakeSnapshot(const std::string& run_folder, const std::string& snapshot,
                                       Versions& taken) const;

  std::string name_;
  std::optional<Host> host_;
  std::string folder_;
  std::vector<std::string> ssh_options_;
  Versions sent_;  // By their paths in the run's folder.
  std::string id_;
  bool was_deleted_ = false;  // The run's folder, since the last copy.
};

}  // namespace lockstep
