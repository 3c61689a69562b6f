#pragma once

#include <string>

#include "net/protocol.h"
#include "net/socket.h"

namespace lockstep {

// For both ends of a node's second connection. It is idle between checkpoints, and keep-alives stop
// a firewall from forgetting it then.
inline SocketOptions CargoSocketOptions(std::string name = "") {
  return {.dead_link_timeout = 2 * kTimeForTakeover,
          .acknowledges_each = true,
          .name = std::move(name)};
}

// An encrypted connection to the process in charge, which must be heard from regularly: a node's to
// the scheduler, or an agent's to the launcher. It belongs to one thread.
class Uplink {
 public:
  // A scheduler may be replaced, so it gets kTimeForTakeover more, and a longer queue.
  enum class Head : uint8_t { kLauncher, kScheduler };

  // Waits up to `start_timeout` for `host` to resolve and to listen, so that processes may start in
  // any order.
  static absl::StatusOr<Uplink> Connect(Network& network, Head head, const std::string& host,
                                        int port, absl::Duration start_timeout,
                                        absl::Duration silence_timeout);
  // Does not wait. `address` is one of those of `host`.
  static absl::StatusOr<Uplink> Begin(Network& network, Head head, const std::string& host,
                                      const std::string& address, int port,
                                      absl::Duration silence_timeout);

  // Sets the protocol version, and returns false if the queue is full.
  template <typename Message>
  bool Send(Message message, const Bytes& payload = {}) {
    message.set_protocol_version(kProtocolVersion);
    return socket_.Send("", message, payload) == SendResult::kQueued;
  }

  std::optional<Packet> Receive(google::protobuf::MessageLite& header);

  // An error if the other end has refused the secret, hung up or fallen silent. Call it when
  // Receive has just come back empty.
  absl::Status Check();
  // Whether it has sent nothing for the timeout, unless it has hung up within that time.
  bool IsFrozen();

  // True once in each interval.
  bool TakeHeartbeatTurn();
  absl::Duration UntilHeartbeat() const;

  void set_silence_timeout(absl::Duration timeout) { silence_timeout_ = timeout; }
  absl::Duration silence_timeout() const { return silence_timeout_; }
  const std::string& address() const { return address_; }
  Socket& socket() { return socket_; }

 private:
  Uplink(Socket socket, Head head, std::string name, std::string address,
         absl::Duration silence_timeout);

  Socket socket_;
  Head head_;
  std::string name_;
  std::string address_;
  absl::Duration silence_timeout_;
  absl::Time last_heard_;
  absl::Time next_heartbeat_;
};

}  // namespace lockstep
