// ZeroMQ sockets that admit only holders of the job's secret.
//
// A connection that drops is made again, and loses and doubles nothing; see net/session.h.
//
// A message is a protobuf header and perhaps a payload, which is sent without a copy. Nothing here
// blocks except Wait. A socket belongs to one thread at a time, and must go before its Network.

#pragma once

#include <google/protobuf/message_lite.h>

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "absl/time/time.h"
#include "base/bytes.h"
#include "base/status.h"
#include "net/session.h"

namespace lockstep {

// One for each process: ZeroMQ's I/O thread, and the thread that answers its ZAP requests.
class Network {
 public:
  explicit Network(std::string_view secret);
  ~Network();

 private:
  friend class Socket;
  struct State;
  std::unique_ptr<State> state_;
};

struct SocketOptions {
  bool encrypt = true;                 // CURVE. Without it, a password opens the connection.
  int64_t max_frame_bytes = 16 << 20;  // A peer that sends more is disconnected.
  int queue_messages = 1000;           // For each peer, each way, until they are acknowledged.
  absl::Duration dead_link_timeout =
      absl::InfiniteDuration();    // For data that is not acknowledged.
  bool acknowledges_each = false;  // See Session.
  std::string name;                // That a connecting socket calls by. Default: a random one.
};

struct Packet {
  std::string peer;  // On a listening socket: the connection that it came from.
  Bytes payload;     // Aligned for float.
};

// A peer that is away gets the message if it comes back. One that is gone has had its time to.
enum class SendResult : uint8_t { kQueued, kQueueFull, kPeerAway, kPeerGone };

// How long a closed connection may take to come back.
inline constexpr absl::Duration kTimeToReconnect = absl::Seconds(1);

class Socket {
 public:
  // What has happened to the socket's connections so far.
  struct Counts {
    int64_t handshakes = 0;
    int64_t refusals = 0;     // Handshakes that failed.
    int64_t disconnects = 0;  // Since the first handshake.
    int64_t malformed = 0;    // Messages that Receive has dropped.
  };

  // An empty `address` means every interface, and port 0 any port.
  static absl::StatusOr<Socket> Listen(Network& network, const std::string& address, int port,
                                       const SocketOptions& options);
  // Keeps trying in the background. Messages wait in the queue until it succeeds.
  static absl::StatusOr<Socket> Connect(Network& network, const std::string& address, int port,
                                        const SocketOptions& options);

  Socket(Socket&&) noexcept;
  Socket& operator=(Socket&&) noexcept;
  ~Socket();

  int port() const;

  // `peer` is empty on a connecting socket. The payload must not change until the peer has it.
  SendResult Send(std::string_view peer, const google::protobuf::MessageLite& header,
                  const Bytes& payload = {});

  // On a listening socket: whether `peer` has called, and its queue is not full.
  bool HasRoomFor(std::string_view peer) const;

  // The next message whose header parses, or nothing.
  std::optional<Packet> Receive(google::protobuf::MessageLite& header);

  // On a listening socket: drops what is kept for `peer`, and whatever it sends from now on.
  void Forget(const std::string& peer);

  // In place of those three, for an owner that keeps the sessions itself. SendFrame returns false
  // if the peer is not connected.
  bool SendFrame(const Frame& frame);
  std::optional<Frame> ReceiveFrame();

  const Counts& counts();
  // On a connecting socket: how long the connection has been closed, or zero.
  absl::Duration TimeClosed();

  // Returns when a socket has a message or news of a connection, when a descriptor is readable, or
  // after `timeout`.
  static void Wait(std::span<Socket* const> sockets, std::span<const int> fds,
                   absl::Duration timeout);

 private:
  struct State;
  explicit Socket(std::unique_ptr<State> state);
  std::unique_ptr<State> state_;
};

}  // namespace lockstep
