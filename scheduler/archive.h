#pragma once

#include <future>
#include <memory>

#include "base/host.h"
#include "checkpoint/writer.h"
#include "scheduler/core.h"

namespace lockstep {

// Does the core's work on checkpoints. Syncing and checking take long, so another thread does them.
class Archive {
 public:
  explicit Archive(std::string run_folder) : run_folder_(std::move(run_folder)) {}

  void Do(const SchedulerEffects::DiskWork& work);
  // An error makes the checkpoint that has been begun fail.
  void Veto(const absl::Status& status) { writer_->Veto(status); }
  // Readable when Report has something to tell.
  int fd() const { return done_.fd(); }
  void Report(SchedulerCore& core, absl::Time now, SchedulerEffects& effects);

 private:
  const std::string run_folder_;
  Wakeup done_;
  std::atomic<bool> is_done_ = false;
  std::unique_ptr<CheckpointWriter> writer_;
  std::future<std::variant<CheckpointWriter::Outcome, FoundCheckpoint>>
      task_;  // Last, since it uses the rest.
};

}  // namespace lockstep
