// The folder that --out names.

#pragma once

#include <sys/types.h>

#include <string>

#include "absl/time/time.h"
#include "base/file.h"
#include "proto/status.pb.h"

namespace lockstep {

// The right to write a run's folder, held for as long as this object lives.
class RunFolderClaim {
 public:
  // Makes `out`, or a new folder under runs/ if that is empty. Refuses one that a live job has
  // claimed or, unless to `resume`, one that holds results. The logs of a job that never started
  // are no obstacle.
  static absl::StatusOr<RunFolderClaim> Make(const std::string& out, bool resume);

  static bool IsHeld(const std::string& folder);
  // Makes and claims the folder again if it has been deleted. Returns whether it did.
  bool Renew();

  // Makes this process the one that OwnerOf names: the one to signal, to stop the job.
  void NoteOwner();
  // Fails unless that process lives, and on this host.
  static absl::StatusOr<pid_t> OwnerOf(const std::string& folder);

  const std::string& folder() const { return folder_; }

 private:
  absl::Status Lock();

  std::string folder_;
  Descriptor lock_;
  Descriptor owner_lock_;
};

inline std::string LogsFolder(const std::string& folder) { return folder + "/logs"; }
inline std::string CheckpointsFolder(const std::string& folder) { return folder + "/checkpoints"; }
inline std::string MetricsPath(const std::string& folder) { return folder + "/metrics.jsonl"; }
inline std::string ModelPath(const std::string& folder) { return folder + "/model.safetensors"; }
inline constexpr const char* kBestName = "best.safetensors";
inline std::string BestPath(const std::string& folder) { return folder + "/" + kBestName; }
// All that the launcher has shown on its terminal.
inline std::string JobLogPath(const std::string& folder) { return LogsFolder(folder) + "/job.log"; }
// It exists while the latest copy to a mirror has failed, and says why.
inline std::string MirrorProblemPath(const std::string& folder) {
  return LogsFolder(folder) + "/.mirror-problem";
}
inline constexpr std::string_view kEventsFilePrefix = "events.out.tfevents.";
inline constexpr std::string_view kCheckpointPrefix = "step-";

// Whole or not.
bool HoldsCheckpoint(const std::string& folder);

// How long a job that has ended waits for the disk to take its logs and its status. A failure may
// have been the disk's.
inline absl::Duration TimeForLastWrites(int exit_status) {
  return absl::Seconds(exit_status == 0 ? 60 : 5);
}

// Counts the scheduler's lines in a log, so that one which takes over knows where to go on. The two
// kinds go to different streams, and so may overtake each other.
struct LogCount {
  void Add(std::string_view line);  // A line that does not begin with a time is not the log's.
  void Serialize(auto& snapshot) { snapshot(notes, problems); }

  int64_t notes = 0;
  int64_t problems = 0;  // Warnings and errors.
};

// What a job is doing. Its status holds the name.
enum class JobState : uint8_t {
  kStarting,
  kTraining,
  kValidating,
  kRecovering,
  kSaving,
  kServingKeys,
  kRunning,  // A program of several ranks, whose steps Lockstep does not know.
  kFinished,
  kFailed,
};
std::string_view NameOf(JobState state);

// The scheduler's view of the job, which it refreshes a few times a second.
absl::Status WriteJobStatus(const std::string& folder, const proto::JobStatus& status);
absl::StatusOr<proto::JobStatus> ReadJobStatus(const std::string& folder);
std::string JobStatusJson(const proto::JobStatus& status);

// A progress bar with the time left, or "" when no training is under way.
std::string ProgressLine(const proto::JobStatus& status);

}  // namespace lockstep
