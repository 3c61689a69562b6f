#include "net/uplink.h"

#include "absl/time/clock.h"
#include "base/clock.h"
#include "base/text.h"
#include "net/address.h"

namespace lockstep {
namespace {

absl::StatusOr<std::string> ListeningAddress(const std::string& host, int port,
                                             absl::Duration timeout) {
  ASSIGN_OR_RETURN(const std::vector<std::string> addresses, Resolve(host));
  return FirstReachable(addresses, port, timeout);
}

std::string_view NameOf(Uplink::Head head) {
  return head == Uplink::Head::kScheduler ? "the scheduler" : "the scheduler's host";
}

}  // namespace

absl::StatusOr<Uplink> Uplink::Begin(Network& network, Head head, const std::string& host,
                                     const std::string& address, int port,
                                     absl::Duration silence_timeout) {
  SocketOptions options;
  if (head == Head::kScheduler) options.queue_messages = kSchedulerQueueMessages;
  ASSIGN_OR_RETURN(Socket socket, Socket::Connect(network, address, port, options));
  return Uplink(std::move(socket), head, absl::StrCat(NameOf(head), " at ", Endpoint(host, port)),
                address, silence_timeout);
}

absl::StatusOr<Uplink> Uplink::Connect(Network& network, Head head, const std::string& host,
                                       int port, absl::Duration start_timeout,
                                       absl::Duration silence_timeout) {
  constexpr absl::Duration kAttemptTime = absl::Seconds(5);
  const absl::Time deadline = MonotonicNow() + start_timeout;
  // A plain connection would look like a stranger to the listener. It is needed only to choose
  // among a name's addresses, so an address is left to ZeroMQ's own retries.
  absl::StatusOr<std::vector<std::string>> addresses = Resolve(host);
  absl::StatusOr<std::string> address = Failure("");
  if (addresses.ok() && addresses->size() == 1) address = addresses->front();
  while (!address.ok()) {
    address = ListeningAddress(host, port, std::min(start_timeout, kAttemptTime));
    if (address.ok()) break;
    if (MonotonicNow() > deadline) {
      return Failure("could not reach ", NameOf(head), " within ", DurationText(start_timeout),
                     ": ", address.status().message());
    }
    absl::SleepFor(absl::Milliseconds(200));
  }
  ASSIGN_OR_RETURN(Uplink link, Begin(network, head, host, *address, port, silence_timeout));
  int64_t refusals_before = 0;
  bool has_greeted = false;
  while (link.socket_.counts().handshakes == 0) {
    // A listener that is given the wrong key hangs up without a word. One failure may be chance,
    // and only those count that come after the listener has shown itself.
    if (link.socket_.counts().refusals >= refusals_before + 3) {
      if (std::exchange(has_greeted, Greets(*address, port)) && has_greeted)
        return BadInput(link.name_,
                        " refuses the connection; the secret must be the same on every node");
      refusals_before = link.socket_.counts().refusals;
    }
    if (MonotonicNow() > deadline)
      return Failure("could not reach ", link.name_, " within ", DurationText(start_timeout));
    Socket::Wait({{&link.socket_}}, {}, absl::Milliseconds(100));
  }
  link.last_heard_ = MonotonicNow();
  return link;
}

Uplink::Uplink(Socket socket, Head head, std::string name, std::string address,
               absl::Duration silence_timeout)
    : socket_(std::move(socket)),
      head_(head),
      name_(std::move(name)),
      address_(std::move(address)),
      silence_timeout_(silence_timeout),
      last_heard_(MonotonicNow()) {}

std::optional<Packet> Uplink::Receive(google::protobuf::MessageLite& header) {
  std::optional<Packet> packet = socket_.Receive(header);
  if (packet) last_heard_ = MonotonicNow();
  return packet;
}

absl::Status Uplink::Check() {
  const bool is_replaceable = head_ == Head::kScheduler;
  const absl::Duration more = is_replaceable ? kTimeForTakeover : absl::ZeroDuration();
  const auto failure = [&](const auto&... what) {
    return Failure(name_, what...,
                   is_replaceable ? ", and none has taken over within " + DurationText(more) : "");
  };
  if (socket_.TimeClosed() > std::max(kTimeToReconnect, more))
    return failure(" has gone: its connection closed");
  if (MonotonicNow() > last_heard_ + silence_timeout_ + more)
    return failure(" has been silent for ", DurationText(silence_timeout_));
  return absl::OkStatus();
}

bool Uplink::IsFrozen() {
  const absl::Duration closed = socket_.TimeClosed();
  return MonotonicNow() > last_heard_ + silence_timeout_ &&
         (closed == absl::ZeroDuration() || closed > silence_timeout_);
}

bool Uplink::TakeHeartbeatTurn() {
  const absl::Time now = MonotonicNow();
  if (now < next_heartbeat_) return false;
  next_heartbeat_ = now + HeartbeatInterval(silence_timeout_);
  return true;
}

absl::Duration Uplink::UntilHeartbeat() const { return next_heartbeat_ - MonotonicNow(); }

}  // namespace lockstep
