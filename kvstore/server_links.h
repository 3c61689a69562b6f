#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "kvstore/control_thread.h"
#include "net/shared_memory.h"
#include "net/socket.h"
#include "proto/exchange.pb.h"

namespace lockstep {

// A worker's connections to the servers of one Setup. Sending does not block: ZeroMQ's thread moves
// the bytes while the caller computes. It belongs to one thread at a time.
class ServerLinks {
 public:
  // All of these must outlive the links.
  struct Worker {
    Network& network;
    ControlThread& control;
    Meter& meter;
    const proto::Welcome& welcome;
    std::function<absl::Status()> check;  // If there is one, its error ends a wait.
  };

  // Greets every server, and trades `own` for the memory of those on this host.
  static absl::StatusOr<std::unique_ptr<ServerLinks>> Connect(const Worker& worker,
                                                              const proto::Setup& setup,
                                                              const Segment& own);

  // For the scheduler.
  const proto::SetUp& report() const { return report_; }
  int size() const { return static_cast<int>(servers_.size()); }
  // Empty unless the server shares it.
  const Bytes& memory(int server) const { return servers_[server].memory; }

  void Send(int server, const proto::Exchange& message, const Bytes& payload = {});
  // The payload of the server's next message, or nothing.
  std::optional<Bytes> Receive(int server, proto::Exchange& message);

  // Returns when something may have arrived, or after `timeout`. Fails as ControlThread::Check
  // does, or if a server has been out of reach for longer than the scheduler would take to notice.
  absl::Status Wait(absl::Duration timeout);

 private:
  struct Server {
    std::string name;
    Socket socket;
    Bytes memory;
  };

  ServerLinks(const Worker& worker, absl::Duration patience)
      : worker_(worker), patience_(patience) {}

  absl::StatusOr<proto::Exchange> AwaitAnswer(int server, absl::Time deadline);
  absl::Status Greet(const proto::Setup& setup, const Segment& own);

  const Worker worker_;
  const absl::Duration patience_;
  std::vector<Server> servers_;
  proto::SetUp report_;
  absl::Status send_status_;
  absl::Time next_check_;
};

}  // namespace lockstep
