#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "kvstore/client_core.h"
#include "net/shared_memory.h"
#include "net/socket.h"
#include "proto/control.pb.h"
#include "proto/exchange.pb.h"

namespace lockstep {

// A worker's connections to the servers. Sending does not block: ZeroMQ's thread moves the bytes
// while the caller computes. It belongs to one thread, which calls Pump now and then.
class Client {
 public:
  // Greets every server, and shares memory with those on this host. `layout` must outlive it.
  static absl::StatusOr<std::unique_ptr<Client>> Connect(Network& network, const Layout& layout,
                                                         const proto::Setup& setup, int rank,
                                                         const std::string& scheduler_address);

  const proto::SetUp& report() const { return report_; }
  const ClientCore& state() const { return *core_; }
  int num_servers() const { return static_cast<int>(servers_.size()); }
  int64_t dropped_messages() const { return dropped_messages_; }
  int64_t tcp_bytes() const { return tcp_bytes_; }

  // Where to write `node`'s gradient, laid out like the weights. It is free again once the pull
  // that was under way during its pushes is complete.
  std::span<float> GradientOf(TreeNode node) const;

  // See ClientCore.
  void StartPull(int64_t version);
  void Offer(int chunk, TreeNode node) { core_->Offer(chunk, node); }

  // Takes in what has arrived and sends what has credit.
  void Pump();

  // Pumps after something has arrived, `wake_fd` has become readable or `timeout` has passed. Fails
  // if the connection to a server is lost.
  absl::Status Wait(int wake_fd, absl::Duration timeout);

 private:
  struct Server {
    std::string name;
    Socket socket;
    Bytes memory;  // Empty unless the server shares it.
  };

  Client(const Layout& layout, Segment gradients)
      : layout_(layout), gradients_(std::move(gradients)) {}

  absl::Status Greet(const proto::Setup& setup, int rank);
  void Take(int server, const proto::Exchange& message, const Bytes& payload);
  void Send(int server, const proto::Exchange& message, const Bytes& payload = {});

  const Layout& layout_;
  const Segment gradients_;
  std::vector<Server> servers_;
  std::optional<ClientCore> core_;
  proto::SetUp report_;
  absl::Status send_status_;
  int64_t dropped_messages_ = 0;
  int64_t tcp_bytes_ = 0;
};

}  // namespace lockstep
