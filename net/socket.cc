#include "net/socket.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <deque>
#include <map>
#include <thread>
#include <zmq.hpp>
#include <zmq_addon.hpp>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "base/clock.h"
#include "net/address.h"
#include "net/secret.h"

namespace lockstep {
namespace {

namespace option = zmq::sockopt;

constexpr int kLingerMilliseconds = 200;
constexpr int kMaxSockets = 20'000;

int Milliseconds(absl::Duration duration) {
  return static_cast<int>(std::clamp<int64_t>(
      absl::ToInt64Milliseconds(absl::Ceil(duration, absl::Milliseconds(1))), 0, 1 << 30));
}

// The C calls are used for traffic because they report by errno, and are retried after a signal.
int SendPart(zmq::socket_t& socket, zmq::message_t frame, bool more) {
  while (zmq_msg_send(frame.handle(), socket.handle(), ZMQ_DONTWAIT | (more ? ZMQ_SNDMORE : 0)) <
         0) {
    if (errno != EINTR) return errno;
  }
  return 0;
}

// Keeps the first `keep` frames of the next message, and returns how many it had.
size_t ReceiveParts(zmq::socket_t& socket, std::span<zmq::message_t> keep,
                    int flags = ZMQ_DONTWAIT) {
  zmq::message_t surplus;
  for (size_t count = 0;;) {
    zmq::message_t& frame = count < keep.size() ? keep[count] : surplus;
    if (zmq_msg_recv(frame.handle(), socket.handle(), flags) < 0) {
      if (errno == EINTR) continue;
      return 0;
    }
    ++count;
    if (!frame.more()) return count;
  }
}

// Without a ZAP handler, CURVE admits anyone who knows the listener's public key.
void AnswerZapRequests(zmq::socket_t socket, const Keys& keys) {
  enum : uint8_t { kVersion, kRequestId, kMechanism = 5, kKeyOrUser, kPassword, kFrames };
  std::array<zmq::message_t, kFrames> request;
  while (ReceiveParts(socket, request, /*flags=*/0) > 0) {  // Until the context shuts down.
    const bool admitted =
        request[kMechanism].to_string_view() == "CURVE"
            ? SecretsEqual(request[kKeyOrUser].to_string_view(), keys.caller_public)
            : request[kMechanism].to_string_view() == "PLAIN" &&
                  SecretsEqual(request[kPassword].to_string_view(), keys.password);
    const std::array<std::string_view, 6> reply = {request[kVersion].to_string_view(),
                                                   request[kRequestId].to_string_view(),
                                                   admitted ? "200" : "400",
                                                   "",
                                                   "",
                                                   ""};
    for (size_t i = 0; i < reply.size(); ++i)
      SendPart(socket, zmq::message_t(reply[i]), i + 1 < reply.size());
  }
}

Bytes PayloadOf(zmq::message_t frame) {
  auto owner = std::make_shared<zmq::message_t>(std::move(frame));
  if (reinterpret_cast<uintptr_t>(owner->data()) % alignof(float) == 0)
    return {owner->data(), owner->size(), owner};
  const char* bytes = owner->data<char>();
  return Bytes::Own(std::vector<char>(bytes, bytes + owner->size()));
}

struct Peer {
  Session<Envelope> session;
  absl::Time away_since = absl::InfiniteFuture();
};

// ZeroMQ calls it on its own thread.
void ReleasePayload(void* /*data*/, void* owner) { delete static_cast<Bytes*>(owner); }

zmq::message_t FrameOf(const Bytes& payload) {
  return {const_cast<char*>(payload.data()), payload.size(), ReleasePayload, new Bytes(payload)};
}

}  // namespace

struct Network::State {
  Keys keys;
  zmq::context_t context{/*io_threads_=*/1, kMaxSockets};
  std::thread zap;
  std::atomic<int> sockets_made = 0;
};

Network::Network(std::string_view secret) : state_(new State{Keys::FromSecret(secret)}) {
  zmq::socket_t zap(state_->context, zmq::socket_type::rep);
  zap.set(option::linger, 0);
  zap.bind("inproc://zeromq.zap.01");
  state_->zap = std::thread(AnswerZapRequests, std::move(zap), std::cref(state_->keys));
}

Network::~Network() {
  state_->context.shutdown();
  state_->zap.join();
}

struct Socket::State {
  State(Network::State& network, zmq::socket_type type, const std::string& address,
        const SocketOptions& options)
      : listens(type == zmq::socket_type::router),
        queue_messages(options.queue_messages),
        acknowledges_each(options.acknowledges_each),
        socket(network.context, type),
        events(network.context, zmq::socket_type::pair) {
    socket.set(option::linger, kLingerMilliseconds);
    socket.set(option::ipv6, address.empty() || absl::StrContains(address, ':'));
    socket.set(option::maxmsgsize, options.max_frame_bytes);
    socket.set(option::sndhwm, 0);  // The session has the bound.
    socket.set(option::reconnect_ivl, 20);
    socket.set(option::reconnect_ivl_max, 200);
    socket.set(option::rcvhwm, options.queue_messages);
    if (options.dead_link_timeout != absl::InfiniteDuration()) {
      socket.set(option::tcp_maxrt, Milliseconds(options.dead_link_timeout));
      socket.set(option::tcp_keepalive, 1);
      socket.set(option::tcp_keepalive_idle, 1);
      socket.set(option::tcp_keepalive_intvl, 1);
    }
    const std::string endpoint = absl::StrCat("inproc://events-", network.sockets_made++);
    const int wanted = ZMQ_EVENT_HANDSHAKE_SUCCEEDED | ZMQ_EVENT_DISCONNECTED |
                       ZMQ_EVENT_HANDSHAKE_FAILED_NO_DETAIL | ZMQ_EVENT_HANDSHAKE_FAILED_PROTOCOL |
                       ZMQ_EVENT_HANDSHAKE_FAILED_AUTH;
    if (zmq_socket_monitor(socket.handle(), endpoint.c_str(), wanted) != 0) throw zmq::error_t();
    events.set(option::linger, 0);
    events.connect(endpoint);
  }

  ~State() { zmq_socket_monitor(socket.handle(), nullptr, 0); }

  void CountEvents() {
    std::array<zmq::message_t, 1> event;
    while (ReceiveParts(events, event) > 0) {
      const auto kind = LoadUnaligned<uint16_t>(event[0].data<char>());
      if (kind == ZMQ_EVENT_HANDSHAKE_SUCCEEDED) {
        ++counts.handshakes;
        closed_at = absl::InfiniteFuture();
        if (!listens && counts.disconnects > 0) PeerNamed("").session.Reconnected(WireTo(""));
      } else if (kind != ZMQ_EVENT_DISCONNECTED) {
        ++counts.refusals;
      } else if (counts.handshakes > 0) {
        ++counts.disconnects;
        closed_at = std::min(closed_at, MonotonicNow());
      }
    }
  }

  Peer& PeerNamed(std::string_view name) {
    auto entry = peers.find(name);
    if (entry == peers.end())
      entry = peers.emplace(name, Peer{Session<Envelope>(queue_messages, acknowledges_each)}).first;
    return entry->second;
  }

  bool Put(std::string_view name, Stamp stamp, const Envelope& body) {
    zmq::message_t frame(sizeof stamp + body.header.size());
    std::memcpy(frame.data(), &stamp, sizeof stamp);
    body.header.copy(frame.data<char>() + sizeof stamp, body.header.size());
    // ZeroMQ takes or refuses a message at its first frame.
    int error = listens ? SendPart(socket, zmq::message_t(name), /*more=*/true) : 0;
    if (error == 0) error = SendPart(socket, std::move(frame), !body.payload.empty());
    if (error == 0 && !body.payload.empty())
      SendPart(socket, FrameOf(body.payload), /*more=*/false);
    return error == 0;
  }

  Session<Envelope>::Wire WireTo(std::string_view name) {
    return [this, name](Stamp stamp, const Envelope& body) {
      absl::Time& away_since = PeerNamed(name).away_since;
      away_since =
          Put(name, stamp, body) ? absl::InfiniteFuture() : std::min(away_since, MonotonicNow());
    };
  }

  std::optional<Frame> Take() {
    const size_t first = listens ? 1 : 0;
    std::array<zmq::message_t, 3> frames;
    while (const size_t count = ReceiveParts(socket, frames)) {
      if (count > first && count <= first + 2 && frames[first].size() >= sizeof(Stamp))
        return Frame{listens ? frames[0].to_string() : "",
                     LoadUnaligned<Stamp>(frames[first].data<char>()),
                     {std::string(frames[first].to_string_view().substr(sizeof(Stamp))),
                      count == first + 2 ? PayloadOf(std::move(frames[first + 1])) : Bytes()}};
      ++counts.malformed;
    }
    return std::nullopt;
  }

  // Gives the next message on the wire to its session. Returns false if there is none.
  bool TakeFromWire() {
    std::optional<Frame> frame = Take();
    if (!frame) return false;
    auto& [name, stamp, body] = *frame;
    if (stamp.received > 0 && !peers.contains(name)) return true;  // Forgotten, or another's.
    for (Envelope& due : PeerNamed(name).session.Take(stamp, std::move(body), WireTo(name)))
      arrived.emplace_back(name, std::move(due));
    return true;
  }

  const bool listens;
  const int queue_messages;
  const bool acknowledges_each;
  zmq::socket_t socket;
  zmq::socket_t events;
  int port = 0;
  Counts counts;
  absl::Time closed_at = absl::InfiniteFuture();
  std::map<std::string, Peer, std::less<>> peers;
  std::deque<std::pair<std::string, Envelope>> arrived;
};

absl::StatusOr<Socket> Socket::Listen(Network& network, const std::string& address, int port,
                                      const SocketOptions& options) {
  const std::string endpoint = Endpoint(address.empty() ? "*" : address, port);
  try {
    auto state =
        std::make_unique<State>(*network.state_, zmq::socket_type::router, address, options);
    zmq::socket_t& socket = state->socket;
    socket.set(option::router_mandatory, true);
    socket.set(option::router_handover, true);
    socket.set(option::backlog, 4096);
    socket.set(option::zap_domain, "lockstep");
    if (options.encrypt) {
      socket.set(option::curve_server, true);
      socket.set(option::curve_secretkey, network.state_->keys.listener_secret);
    } else {
      socket.set(option::plain_server, true);
    }
    socket.bind("tcp://" + endpoint);
    const std::string bound = socket.get(option::last_endpoint);
    if (!absl::SimpleAtoi(bound.substr(bound.rfind(':') + 1), &state->port))
      return Failure("no port in ", bound);
    return Socket(std::move(state));
  } catch (const zmq::error_t& error) {
    return Failure("cannot listen at ", endpoint, ": ", error.what());
  }
}

absl::StatusOr<Socket> Socket::Connect(Network& network, const std::string& address, int port,
                                       const SocketOptions& options) {
  const Keys& keys = network.state_->keys;
  try {
    auto state =
        std::make_unique<State>(*network.state_, zmq::socket_type::dealer, address, options);
    zmq::socket_t& socket = state->socket;
    if (options.encrypt) {
      socket.set(option::curve_serverkey, keys.listener_public);
      socket.set(option::curve_publickey, keys.caller_public);
      socket.set(option::curve_secretkey, keys.caller_secret);
    } else {
      socket.set(option::plain_username, "lockstep");
      socket.set(option::plain_password, keys.password);
    }
    // The same after a reconnection.
    socket.set(option::routing_id, options.name.empty() ? NewToken().substr(0, 24) : options.name);
    socket.connect("tcp://" + Endpoint(address, port));
    state->port = port;
    return Socket(std::move(state));
  } catch (const zmq::error_t& error) {
    return Failure("cannot connect to ", Endpoint(address, port), ": ", error.what());
  }
}

Socket::Socket(std::unique_ptr<State> state) : state_(std::move(state)) {}
Socket::Socket(Socket&&) noexcept = default;
Socket& Socket::operator=(Socket&&) noexcept = default;
Socket::~Socket() = default;

int Socket::port() const { return state_->port; }

SendResult Socket::Send(std::string_view peer, const google::protobuf::MessageLite& header,
                        const Bytes& payload) {
  if (state_->listens && !state_->peers.contains(peer)) return SendResult::kPeerGone;
  // A sender that is always busy with another socket would never see the receipts.
  while (!state_->listens && state_->acknowledges_each &&
         std::ssize(state_->arrived) < state_->queue_messages && state_->TakeFromWire()) {
  }
  Peer& state = state_->PeerNamed(peer);
  const bool has_room =
      state.session.Send({header.SerializeAsString(), payload}, state_->WireTo(peer));
  if (state.away_since == absl::InfiniteFuture())
    return has_room ? SendResult::kQueued : SendResult::kQueueFull;
  return MonotonicNow() > state.away_since + kTimeToReconnect ? SendResult::kPeerGone
                                                              : SendResult::kPeerAway;
}

bool Socket::HasRoomFor(std::string_view peer) const {
  const auto known = state_->peers.find(peer);
  return known != state_->peers.end() && known->second.session.has_room();
}

std::optional<Packet> Socket::Receive(google::protobuf::MessageLite& header) {
  while (!state_->arrived.empty() || state_->TakeFromWire()) {
    if (state_->arrived.empty()) continue;
    auto [peer, body] = std::move(state_->arrived.front());
    state_->arrived.pop_front();
    if (header.ParseFromString(body.header))
      return Packet{std::move(peer), std::move(body.payload)};
    ++state_->counts.malformed;
  }
  return std::nullopt;
}

void Socket::Forget(const std::string& peer) { state_->peers.erase(peer); }

bool Socket::SendFrame(const Frame& frame) {
  return state_->Put(frame.peer, frame.stamp, frame.body);
}

std::optional<Frame> Socket::ReceiveFrame() { return state_->Take(); }

absl::Duration Socket::TimeClosed() {
  state_->CountEvents();
  return std::max(absl::ZeroDuration(), MonotonicNow() - state_->closed_at);
}

const Socket::Counts& Socket::counts() {
  state_->CountEvents();
  return state_->counts;
}

void Socket::Wait(std::span<Socket* const> sockets, std::span<const int> fds,
                  absl::Duration timeout) {
  std::vector<zmq_pollitem_t> items;
  items.reserve(2 * sockets.size() + fds.size());
  for (Socket* socket : sockets) {
    if (!socket->state_->arrived.empty()) return;
    items.push_back({socket->state_->socket.handle(), 0, ZMQ_POLLIN, 0});
    items.push_back({socket->state_->events.handle(), 0, ZMQ_POLLIN, 0});
  }
  for (const int fd : fds) items.push_back({nullptr, fd, ZMQ_POLLIN, 0});
  zmq_poll(items.data(), static_cast<int>(items.size()), Milliseconds(timeout));
  for (size_t i = 0; i < sockets.size(); ++i) {
    if (items[2 * i + 1].revents != 0) sockets[i]->state_->CountEvents();
  }
}

}  // namespace lockstep
