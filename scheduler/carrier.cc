#include "scheduler/carrier.h"

#include "absl/strings/strip.h"
#include "net/uplink.h"
#include "protocol/cargo.h"

namespace lockstep {

absl::StatusOr<std::unique_ptr<Carrier>> Carrier::Listen(std::string_view secret,
                                                         const std::string& address, int port,
                                                         int takeovers) {
  std::unique_ptr<Carrier> self(new Carrier(secret, takeovers));
  ASSIGN_OR_RETURN(self->socket_,
                   Socket::Listen(self->network_, address, port, CargoSocketOptions()));
  self->port_ = self->socket_->port();
  self->thread_ = std::thread(&Carrier::Run, self.get());
  return self;
}

Carrier::~Carrier() {
  {
    const std::scoped_lock lock(mutex_);
    is_closing_ = true;
  }
  has_orders_.Raise();
  if (thread_.joinable()) thread_.join();
}

void Carrier::Send(SchedulerEffects::Message cargo) {
  const std::scoped_lock lock(mutex_);
  to_send_.push_back(std::move(cargo));
  has_orders_.Raise();
}

void Carrier::Forget(const std::string& peer) {
  const std::scoped_lock lock(mutex_);
  to_forget_.push_back(peer);
  has_orders_.Raise();
}

std::vector<SchedulerEffects::Message> Carrier::TakeArrivals() {
  const std::scoped_lock lock(mutex_);
  if (arrivals_.empty()) return {};
  has_arrivals_.Clear();
  has_orders_.Raise();  // There is room again.
  return std::exchange(arrivals_, {});
}

void Carrier::Run() {
  while (true) {
    has_orders_.Clear();
    std::unique_lock lock(mutex_);
    if (is_closing_) return;
    for (SchedulerEffects::Message& cargo : std::exchange(to_send_, {}))
      waiting_[prefix_ + cargo.peer].push_back(std::move(cargo));
    const std::vector<std::string> forgotten = std::exchange(to_forget_, {});
    lock.unlock();
    for (const std::string& peer : forgotten) {
      waiting_.erase(prefix_ + peer);
      socket_->Forget(prefix_ + peer);
    }
    std::vector<Socket*> sockets;
    if (Receive()) sockets.push_back(&*socket_);
    SendWaiting();
    Socket::Wait(sockets, {{has_orders_.fd()}}, absl::Seconds(1));
  }
}

void Carrier::SendWaiting() {
  for (auto entry = waiting_.begin(); entry != waiting_.end();) {
    auto& [name, queue] = *entry;
    for (; !queue.empty() && socket_->HasRoomFor(name); queue.pop_front())
      socket_->Send(name, queue.front().control, queue.front().payload);
    entry = queue.empty() ? waiting_.erase(entry) : std::next(entry);
  }
}

bool Carrier::Receive() {
  constexpr size_t kMostArrivals = 32;
  for (proto::Control message; const std::optional<Packet> packet = socket_->Receive(message);) {
    std::string_view peer = packet->peer;
    if (!IsCargo(message) || !absl::ConsumePrefix(&peer, prefix_)) continue;
    const std::scoped_lock lock(mutex_);
    arrivals_.push_back({std::string(peer), message, packet->payload});
    has_arrivals_.Raise();
    if (arrivals_.size() >= kMostArrivals) return false;
  }
  return true;
}

}  // namespace lockstep
