#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <thread>

#include "base/host.h"
#include "job/environment.h"
#include "net/uplink.h"
#include "worker/meter.h"

namespace lockstep {

// A worker's connection to the scheduler. It has its own thread, so a long step is not silence.
//
// The training thread's waits all end when the job does, and the scheduler's --step_timeout bounds
// that. If the training thread is stuck when the job ends, this thread ends the process.
class ControlThread {
 public:
  // Both references must outlive it.
  ControlThread(Uplink link, const NodeOptions& options, Meter& meter);
  ~ControlThread();

  void Send(proto::Control message);

  // The scheduler's next instruction. Fails once the job has ended.
  absl::StatusOr<proto::Control> Next();

  // Fails once the job has ended. From then on `ended_fd` is readable, too.
  absl::Status Check() const {
    return has_ended_ ? absl::CancelledError("the job has ended") : absl::OkStatus();
  }
  int ended_fd() const { return ended_.fd(); }

  // The exit status, if the job ends within `timeout`.
  std::optional<int> AwaitEnd(absl::Duration timeout);

 private:
  void Run();
  void SendHeartbeat();
  std::optional<int> Serve();  // Returns an exit status when the job has ended.

  Uplink link_;
  const NodeOptions& options_;
  Meter& meter_;
  Wakeup has_mail_;
  Wakeup ended_;
  std::atomic<bool> has_ended_ = false;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<proto::Control> inbox_;
  std::deque<proto::Control> outbox_;  // At most a report for each slice, and then a wait.
  std::optional<int> exit_status_;
  bool closing_ = false;

  std::thread thread_;
};

}  // namespace lockstep
