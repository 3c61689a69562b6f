#pragma once

#include <memory>

#include "base/task_queue.h"
#include "job/run_folder.h"
#include "proto/agent.pb.h"
#include "tools/launcher/output.h"

namespace lockstep {

// Claims a run's folder again if it is deleted while the job runs, so that `stop`, `status` and
// `join` still find the job, and no second one starts there. It looks on a thread of its own.
class FolderKeeper {
 public:
  // `output` must outlive it.
  FolderKeeper(std::shared_ptr<RunFolderClaim> claim, proto::Invitation invitation,
               JobOutput& output);
  FolderKeeper(const FolderKeeper&) = delete;
  ~FolderKeeper();

 private:
  struct State;

  const std::shared_ptr<State> state_;
  TaskQueue thread_;
};

}  // namespace lockstep
