#pragma once

#include <optional>

#include "base/clock.h"
#include "net/shared_memory.h"
#include "node/meter.h"
#include "proto/exchange.pb.h"

namespace lockstep {

// The error of a wait that a user's program has asked to end, as on Ctrl-C.
inline absl::Status Interrupted() {
  return absl::DeadlineExceededError("the wait was interrupted");
}
inline bool IsInterrupted(const absl::Status& status) { return absl::IsDeadlineExceeded(status); }

// Whether an instruction that is still pending is pointless once the `later` one has come.
inline bool Supersedes(const proto::Control& later, const proto::Control& earlier) {
  if (later.has_setup()) return earlier.has_setup() || earlier.has_plan();
  return later.has_plan() && earlier.has_plan();
}

// Keeps out the pieces of a parcel that has been given up. They can come long after the next
// instruction, and would cut short the work on that.
class PieceFilter {
 public:
  // Give it every instruction in turn.
  bool Admits(const proto::Control& instruction) {
    if (instruction.has_piece()) return instruction.piece().generation() == open_parcel_;
    // While a parcel is under way, the scheduler sends its takers nothing else but halts.
    if (!instruction.has_halt()) open_parcel_ = instruction.parcel().generation();
    return true;
  }

 private:
  uint32_t open_parcel_ = 0;
};

// All that a worker's clients know of the world: the scheduler, the servers and the time. Behind it
// is a real job, a store in the same process, or the simulation. It belongs to one thread at a
// time.
//
// Each instruction of the scheduler ends the work on the one before. So every wait fails with
// Aborted while an instruction is pending, and with Cancelled once the job has ended. The
// scheduler's --step_timeout bounds how long it can take until one of these happens.
class Connections {
 public:
  virtual ~Connections() = default;

  // Call it first.
  absl::Status AwaitWelcome() {
    ASSIGN_OR_RETURN(const proto::Control message, NextInstruction());
    if (!message.has_welcome()) return Failure("the scheduler did not welcome this worker");
    welcome_ = message.welcome();
    return absl::OkStatus();
  }
  const proto::Welcome& welcome() const { return welcome_; }
  Meter& meter() { return meter_; }

  virtual void Tell(proto::Control message, Bytes payload = {}) = 0;
  virtual absl::StatusOr<proto::Control> NextInstruction() = 0;
  // The error that a wait would end with now, if any.
  virtual absl::Status Check() = 0;
  // Tells the scheduler that this worker is done, and waits until it has heard.
  virtual absl::Status Leave() = 0;

  // Leaves any earlier servers, greets those of `setup`, and tells the scheduler when it has. A
  // server on this host maps `own`.
  virtual absl::Status Connect(const proto::Setup& setup, const Segment& own) = 0;
  virtual int num_servers() const = 0;
  virtual Bytes MemoryOf(int server) const = 0;  // Empty unless the server shares it.
  // It does not block.
  virtual void Send(int server, const proto::Exchange& message, const Bytes& payload = {}) = 0;
  // The payload of the server's next message, or nothing.
  virtual std::optional<Bytes> Receive(int server, proto::Exchange& message) = 0;
  // Returns when a server's message may have arrived, or after a tenth of a second.
  virtual absl::Status Wait() = 0;

  virtual absl::Time Now() const { return MonotonicNow(); }
  // How many rounds of this size a server may have to hold of pushes that come as payloads.
  virtual int CreditRounds(int64_t round_bytes) const {
    return std::max<int>(2, (32 << 20) / round_bytes);
  }

 private:
  proto::Welcome welcome_;
  Meter meter_;
};

}  // namespace lockstep
