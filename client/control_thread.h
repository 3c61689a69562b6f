#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <thread>

#include "absl/base/thread_annotations.h"
#include "base/host.h"
#include "client/connections.h"
#include "job/environment.h"
#include "node/meter.h"
#include "node/scheduler_link.h"
#include "node/sigterm.h"
#include "proto/control.pb.h"

namespace lockstep {

// A worker's connection to the scheduler. It has its own thread, so a long step is not silence.
class ControlThread {
 public:
  // Both references must outlive it. With `owns_process`, it ends the process if the training
  // thread is stuck when the job ends.
  ControlThread(SchedulerLink link, const NodeOptions& options, Meter& meter, bool owns_process);
  ~ControlThread();

  // Waits for room, or for the job's end.
  void Send(proto::Control message, Bytes payload = {});

  // The scheduler's next instruction, or nothing after `timeout`. Fails once the job has ended.
  absl::StatusOr<std::optional<proto::Control>> Next(absl::Duration timeout);

  // Aborted while an instruction waits, and Cancelled once the job has ended. Then `fd` is
  // readable.
  absl::Status Check() const;
  int fd() const { return has_news_.fd(); }

  // How the job ended, if it does within `timeout`.
  std::optional<proto::Outcome> AwaitEnd(absl::Duration timeout);

  const std::string& scheduler_address() const { return scheduler_address_; }

 private:
  void Run();
  void SendHeartbeat();
  std::optional<proto::Outcome> Serve();            // Returns an outcome when the job has ended.
  bool Deliver(const proto::Control& instruction);  // False if there is no room.

  SchedulerLink link_;                         // Only the thread uses it.
  std::optional<SigtermDelay> sigterm_delay_;  // Likewise. For a job that has checkpoints.
  PieceFilter pieces_;                         // Likewise.
  const std::string scheduler_address_;
  const NodeOptions& options_;
  Meter& meter_;
  const bool owns_process_;
  Wakeup has_mail_;
  Wakeup has_news_;
  std::atomic<bool> is_quiet_ = true;  // There is neither an instruction nor an outcome.

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<proto::Control> inbox_ ABSL_GUARDED_BY(mutex_);
  std::deque<std::pair<proto::Control, Bytes>> outbox_ ABSL_GUARDED_BY(mutex_);
  std::optional<proto::Outcome> outcome_ ABSL_GUARDED_BY(mutex_);
  bool closing_ ABSL_GUARDED_BY(mutex_) = false;

  std::thread thread_;
};

}  // namespace lockstep
