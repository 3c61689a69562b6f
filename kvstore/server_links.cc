#include "kvstore/server_links.h"

#include "base/clock.h"
#include "base/text.h"
#include "job/job.h"
#include "kvstore/tensor_socket.h"
#include "net/address.h"

namespace lockstep {

using proto::Exchange;

absl::StatusOr<std::unique_ptr<ServerLinks>> ServerLinks::Connect(const Worker& worker,
                                                                  const proto::Setup& setup,
                                                                  const Segment& own) {
  if (setup.servers().empty()) return Failure("the setup has no server");
  std::unique_ptr<ServerLinks> links(
      new ServerLinks(worker, NodeTimeout(setup.job()) + 3 * kTimeToReconnect));
  for (const proto::Address& address : setup.servers()) {
    const std::string& host =
        address.host().empty() ? worker.control.scheduler_address() : address.host();
    const std::string name =
        absl::StrCat("server ", address.rank(), " at ", Endpoint(host, address.port()));
    ASSIGN_OR_RETURN(const std::vector<std::string> addresses, InContext(name, Resolve(host)));
    ASSIGN_OR_RETURN(Socket socket,
                     Socket::Connect(worker.network, addresses.front(), address.port(),
                                     TensorSocketOptions(setup.job())));
    links->servers_.push_back({name, std::move(socket), {}});
  }
  RETURN_IF_ERROR(links->Greet(setup, own));
  return links;
}

absl::StatusOr<Exchange> ServerLinks::AwaitAnswer(int server, absl::Time deadline) {
  Exchange answer;
  while (!Receive(server, answer)) {
    if (MonotonicNow() > deadline)
      return Failure("cannot reach ", servers_[server].name,
                     ": it does not answer; is a firewall in the way?");
    RETURN_IF_ERROR(worker_.control.Check());
    Socket::Wait({{&servers_[server].socket}}, {{worker_.control.fd()}}, deadline - MonotonicNow());
  }
  return answer;
}

absl::Status ServerLinks::Greet(const proto::Setup& setup, const Segment& own) {
  const absl::Time deadline = MonotonicNow() + patience_;
  Exchange hello;
  hello.mutable_hello()->set_worker(worker_.welcome.rank());
  hello.mutable_hello()->set_incarnation(worker_.welcome.incarnation());
  hello.mutable_hello()->set_setup_generation(setup.generation());
  for (int i = 0; i < size(); ++i) Send(i, hello);
  report_.set_generation(setup.generation());
  report_.set_why_no_shared_memory(own.why_private());
  for (int i = 0; i < size(); ++i) {
    ASSIGN_OR_RETURN(const Exchange answer, AwaitAnswer(i, deadline));
    if (!own.is_shared() || answer.hello().memory_socket().empty()) continue;
    const absl::StatusOr<MemoryOffer> offer =
        MemoryOffer::Make(answer.hello().memory_socket(), own);
    if (!offer.ok()) continue;
    Exchange share;
    share.mutable_share()->set_ticket(offer->ticket());
    Send(i, share);
    RETURN_IF_ERROR(AwaitAnswer(i, deadline).status());
    if (const absl::StatusOr<Bytes> memory = offer->Collect(); memory.ok()) {
      servers_[i].memory = *memory;
      report_.set_servers_in_shared_memory(report_.servers_in_shared_memory() + 1);
    } else {
      report_.set_why_no_shared_memory(memory.status().message());
    }
  }
  return send_status_;
}

void ServerLinks::Send(int server, const Exchange& message, const Bytes& payload) {
  if (!payload.empty()) worker_.meter.AddTraffic(std::ssize(payload), std::ssize(payload));
  if (servers_[server].socket.Send("", message, payload) != SendResult::kQueued)
    send_status_.Update(Failure(servers_[server].name, " takes no more messages"));
}

std::optional<Bytes> ServerLinks::Receive(int server, Exchange& message) {
  std::optional<Packet> packet = servers_[server].socket.Receive(message);
  if (!packet) return std::nullopt;
  if (!packet->payload.empty()) worker_.meter.AddTraffic(std::ssize(packet->payload), 0);
  return std::move(packet->payload);
}

absl::Status ServerLinks::Wait(absl::Duration timeout) {
  RETURN_IF_ERROR(worker_.control.Check());
  if (worker_.check) RETURN_IF_ERROR(worker_.check());
  RETURN_IF_ERROR(send_status_);
  if (const absl::Time now = MonotonicNow(); now > next_check_) {
    next_check_ = now + absl::Milliseconds(500);
    for (Server& server : servers_) {
      if (server.socket.TimeClosed() > patience_)
        return Failure("cannot reach ", server.name, " for ", DurationText(patience_));
    }
  }
  std::vector<Socket*> sockets;
  for (Server& server : servers_) sockets.push_back(&server.socket);
  Socket::Wait(sockets, {{worker_.control.fd()}}, timeout);
  return absl::OkStatus();
}

}  // namespace lockstep
