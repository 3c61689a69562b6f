#pragma once

#include <memory>

#include "base/file_watch.h"
#include "scheduler/effects.h"

namespace lockstep {

// Does the core's work on checkpoints. It belongs to one thread at a time. What an earlier
// scheduler has begun is dropped, and its Commit fails; see WasCutOff.
class Archive {
 public:
  // `files` must outlive it.
  Archive(FileSystem& files, std::string run_folder)
      : files_(files), run_folder_(std::move(run_folder)) {}

  // Call it soon after the file of --init_from has been mapped, which may then be moved or
  // replaced.
  void WatchStartingWeights(const std::string& path);

  DiskResult Do(const SchedulerEffects::DiskWork& work);
  // An error makes the checkpoint that has been begun fail.
  void Veto(const absl::Status& status) {
    if (writer_) writer_->Veto(status);
  }

 private:
  BytesRead Read(const SchedulerEffects::Read& read);
  // Until there is a later checkpoint, the mapped file of --init_from stands for step 0.
  absl::Status CheckStartingWeights(const Checkpoint& source) const;

  FileSystem& files_;
  const std::string run_folder_;
  std::unique_ptr<CheckpointWriter> writer_;
  // The last source that lacked its bytes, and its tensors with them.
  std::shared_ptr<const Checkpoint> source_;
  absl::StatusOr<StoredTensors> mapped_;
  std::shared_ptr<const FileWatch> starting_weights_;
  int64_t starting_weights_written_at_ = 0;
};

}  // namespace lockstep
