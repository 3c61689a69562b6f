#pragma once

#include <map>
#include <optional>
#include <set>

#include "base/console.h"
#include "base/host.h"
#include "net/socket.h"
#include "scheduler/carrier.h"
#include "scheduler/durable_core.h"
#include "scheduler/recorder.h"

namespace lockstep {

// Joins the core to its sockets, the run's folder, the terminal and the clock.
class Driver {
 public:
  // `core` must outlive it. Without a launcher to keep it, the scheduler writes its own `log_file`.
  Driver(DurableCore& core, Socket socket, std::unique_ptr<Carrier> carrier,
         std::optional<AppendFile> log_file);

  void On(DurableCore::Event event);
  proto::JobStatus Status();
  // Until the job has ended. Returns the exit status.
  int Run(const Signals& signals);

 private:
  void Step(const Signals& signals);
  void Tick();
  void ReceiveWaitingFrames();
  void CarryOut();
  bool IsGoneFor(const Frame& frame);  // Sends it.
  void Print(const SchedulerEffects::Line& line);
  const std::optional<proto::Outcome>& outcome() const { return core_.core().outcome(); }

  DurableCore& core_;
  const proto::Job job_;
  Socket socket_;
  const std::unique_ptr<Carrier> carrier_;
  Recorder recorder_;
  Console console_;
  // Since when no message could be sent to a peer.
  std::map<std::string, absl::Time> away_since_;
  // Peers of an earlier scheduler that have not called this one. They have --node_timeout for that.
  std::set<std::string> awaited_;
  absl::Time next_tick_;
  bool is_ending_ = false;
};

}  // namespace lockstep
