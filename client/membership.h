#pragma once

#include <functional>
#include <memory>

#include "kvstore/server_links.h"

namespace lockstep {

// Asked several times a second during a wait. True ends the wait with IsInterrupted.
using InterruptCheck = std::function<bool()>;
inline absl::Status Interrupted() {
  return absl::DeadlineExceededError("the wait was interrupted");
}
inline bool IsInterrupted(const absl::Status& status) { return absl::IsDeadlineExceeded(status); }

// The place of a user's program in the job that its environment names.
class Membership {
 public:
  static bool IsLaunched();
  // Registers, and waits to be welcomed.
  static absl::StatusOr<std::unique_ptr<Membership>> Join(InterruptCheck is_interrupted);

  ServerLinks::Worker worker() {
    return {network_, *control_, meter_, welcome_, [this] { return CheckInterrupt(); }};
  }
  const proto::Welcome& welcome() const { return welcome_; }
  ControlThread& control() { return *control_; }
  Meter& meter() { return meter_; }

  absl::Status CheckInterrupt();
  absl::StatusOr<proto::Control> NextInstruction();
  // Tells the scheduler that this worker is done, and waits until it has heard.
  absl::Status Leave();

 private:
  Membership(NodeOptions options, InterruptCheck is_interrupted)
      : options_(std::move(options)),
        is_interrupted_(std::move(is_interrupted)),
        network_(options_.secret) {}

  const NodeOptions options_;
  const InterruptCheck is_interrupted_;
  absl::Time next_check_;
  Network network_;
  Meter meter_;
  proto::Welcome welcome_;
  std::optional<ControlThread> control_;
};

}  // namespace lockstep
