#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "net/shared_memory.h"
#include "net/socket.h"
#include "server/core.h"

namespace lockstep {

// Where workers connect to a server. It knows which connection is which worker, trades shared
// memory with those on this host, and turns their messages into the core's events.
class WorkerPort {
 public:
  // `weights` and `core` must outlive it.
  WorkerPort(const proto::Setup& setup, Socket socket, const Segment& weights, ServerCore& core);

  Socket& socket() { return socket_; }

  // Handles one message, and returns false if there was none.
  bool ReceiveOne(ServerCore::Effects& effects);
  void Send(const ServerCore::Effects::ToWorker& send);

  void AddCounts(proto::Heartbeat& progress);

 private:
  struct Worker {
    uint32_t incarnation = 0;
    std::string peer;  // Empty until it has said hello.
    Bytes gradients;   // Empty unless it shares its memory.
  };

  bool Greet(const std::string& peer, const proto::Exchange::Hello& hello);
  bool Handle(int rank, const proto::Exchange& message, Bytes payload,
              ServerCore::Effects& effects);

  Socket socket_;
  const Segment& weights_;
  ServerCore& core_;
  std::optional<MemoryCounter> counter_;
  std::vector<Worker> workers_;
  std::map<std::string, int> ranks_;  // By peer.
  int64_t dropped_messages_ = 0;
  int64_t tcp_bytes_ = 0;
};

}  // namespace lockstep
