#pragma once

#include <functional>
#include <map>
#include <memory>
#include <random>
#include <variant>

#include "absl/time/time.h"
#include "base/bytes.h"
#include "net/session.h"
#include "proto/control.pb.h"
#include "proto/exchange.pb.h"

namespace lockstep {

// A clock, and wires that delay, reorder, repeat and lose what real sessions put on them.
class SimulatedNetwork {
 public:
  struct Process {
    bool is_dead = false;
    absl::Time paused_until;
  };
  struct Message {
    std::variant<proto::Control, proto::Exchange> header;
    Bytes payload;  // Not a copy, so that a buffer that is written too early shows.
  };
  using Handler = std::function<void(const Message&)>;
  // One end of a connection.
  struct End {
    Process* process = nullptr;
    Handler handler;
    // In place of that and the session, for a process that keeps its sessions itself.
    std::function<void(Stamp, const std::shared_ptr<const Message>&)> frame_handler;
    Session<std::shared_ptr<const Message>> session{1 << 16};
    End* other = nullptr;
    bool is_caller = false;
    absl::Time broken_until;  // Kept by the caller's end.
  };

  SimulatedNetwork(uint64_t seed, double fault_rate) : random_(seed), fault_rate_(fault_rate) {}

  absl::Time now() const { return now_; }
  int64_t Below(int64_t limit) { return static_cast<int64_t>(random_() % limit); }
  bool Chance(double rate) { return static_cast<double>(Below(1'000'000)) < rate * 1e6; }
  // Mostly short, and now and then up to `longest`.
  absl::Duration Delay(absl::Duration longest) {
    return longest * Below(1000) / (Chance(0.1) ? 1000 : 20'000);
  }

  Process* NewProcess() { return &processes_.emplace_back(); }
  // Returns the caller's end.
  End* Connect(Process* caller, Process* listener);
  void Send(End* from, Message message);
  // For an end that has a frame handler. A receipt has no message.
  void SendFrame(End* from, Stamp stamp, const std::shared_ptr<const Message>& message) {
    WireFrom(from)(stamp, message);
  }
  // `listener` takes the place of the process that `caller` was connected to.
  void Reconnect(End* caller, Process* listener);

  // `action` waits while `process` is paused, and is dropped once it is dead.
  void After(absl::Duration delay, Process* process, std::function<void()> action);
  // Runs the next action. False if there is none.
  bool Step();

  int64_t faults = 0;

 private:
  Session<std::shared_ptr<const Message>>::Wire WireFrom(End* from);

  std::mt19937_64 random_;
  const double fault_rate_;
  absl::Time now_;
  std::deque<Process> processes_;
  std::deque<End> ends_;
  std::multimap<absl::Time, std::pair<Process*, std::function<void()>>> actions_;
};

}  // namespace lockstep
