#include "client/membership.h"

#include "base/clock.h"
#include "job/job.h"
#include "net/scheduler_link.h"

namespace lockstep {

bool Membership::IsLaunched() { return !Variable("DMLC_PS_ROOT_URI").empty(); }

absl::StatusOr<std::unique_ptr<Membership>> Membership::Join(InterruptCheck is_interrupted) {
  if (!IsLaunched())
    return BadInput(
        "this program was not started by `lockstep launch`; to run it alone, create the store "
        "\"local\"");
  ASSIGN_OR_RETURN(NodeOptions options, ReadNodeOptions("worker"));
  std::unique_ptr<Membership> self(new Membership(std::move(options), std::move(is_interrupted)));
  ASSIGN_OR_RETURN(Uplink link, ConnectToScheduler(self->network_, self->options_));
  self->control_.emplace(std::move(link), self->options_, self->meter_, /*owns_process=*/false);
  ASSIGN_OR_RETURN(const proto::Control message, self->NextInstruction());
  if (!message.has_welcome()) return Failure("the scheduler did not welcome this worker");
  self->welcome_ = message.welcome();
  return self;
}

absl::Status Membership::CheckInterrupt() {
  const absl::Time now = MonotonicNow();
  if (!is_interrupted_ || now < next_check_) return absl::OkStatus();
  next_check_ = now + absl::Milliseconds(50);
  return is_interrupted_() ? Interrupted() : absl::OkStatus();
}

absl::StatusOr<proto::Control> Membership::NextInstruction() {
  while (true) {
    ASSIGN_OR_RETURN(std::optional<proto::Control> message,
                     control_->Next(absl::Milliseconds(100)));
    if (message) return *std::move(message);
    RETURN_IF_ERROR(CheckInterrupt());
  }
}

absl::Status Membership::Leave() {
  proto::Control message;
  *message.mutable_heartbeat() = meter_.Read();
  control_->Send(message);
  message.set_leaving(true);
  control_->Send(message);
  const std::optional<proto::Outcome> outcome = control_->AwaitEnd(NodeTimeout(welcome_.job()));
  if (!outcome) return Failure("the scheduler did not answer this worker's leave");
  return outcome->exit_status() == 0 ? absl::OkStatus() : Failure(outcome->reason());
}

}  // namespace lockstep
