#pragma once

#include <deque>

#include "client/connections.h"
#include "tests/simulation/fiber.h"
#include "tests/simulation/network.h"

namespace lockstep {

// A simulated worker: a program that blocks, as real ones do, with the messages that it has yet to
// read. The program reaches it through real clients, for which it makes the Connections.
class WorkerProcess {
 public:
  struct Server {
    SimulatedNetwork::End* end = nullptr;
    Bytes memory;
    std::deque<SimulatedNetwork::Message> inbox;
  };
  // The cluster's side.
  struct Host {
    SimulatedNetwork& network;
    SimulatedNetwork::Process* process;
    int credit_rounds;
    std::function<void(proto::Control, const Bytes&)> tell;
    // To the server at `place` of a setup, whose messages are to go to OnExchange.
    std::function<Server(const proto::Setup&, int place, const Bytes& own)> connect;
    std::function<void(const proto::Exchange&)> observe;
    std::function<void(const absl::Status&)> exit;
  };

  WorkerProcess(Host host, std::function<absl::Status(WorkerProcess&)> program);
  ~WorkerProcess();  // Its waits fail from then on, so that the program returns.

  void OnControl(const proto::Control& message);
  void OnExchange(int place, SimulatedNetwork::Message message);
  // Starts the program, or ends a nap. Returns the heartbeat.
  proto::Heartbeat Beat();

  // For the program, which makes one Connections.
  std::unique_ptr<Connections> Connect();
  void Compute();  // Takes some time, during which nothing is read.

  bool is_stuck = false;  // Its next computation never ends.

 private:
  class SimulatedConnections;

  void Wake();

  const Host host_;
  Connections* connections_ = nullptr;
  std::deque<proto::Control> instructions_;
  PieceFilter pieces_;
  std::vector<Server> servers_;
  std::optional<proto::Outcome> outcome_;
  bool is_computing_ = false;
  absl::Status result_;
  Fiber fiber_;
};

}  // namespace lockstep
