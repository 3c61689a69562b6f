#include "client/job_connections.h"

#include "base/text.h"
#include "job/job.h"
#include "net/address.h"
#include "node/scheduler_link.h"
#include "node/tensor_socket.h"

namespace lockstep {
namespace {

using proto::Exchange;

constexpr absl::Duration kLongestNap = absl::Milliseconds(100);

}  // namespace

absl::StatusOr<std::unique_ptr<JobConnections>> JobConnections::Open(NodeOptions options,
                                                                     bool owns_process) {
  std::unique_ptr<JobConnections> self(new JobConnections(std::move(options)));
  ASSIGN_OR_RETURN(SchedulerLink link, SchedulerLink::Connect(self->network_, self->options_));
  self->control_.emplace(std::move(link), self->options_, self->meter(), owns_process);
  self->AlsoWakeOn(self->control_->fd());
  return self;
}

absl::StatusOr<std::unique_ptr<JobConnections>> JobConnections::OpenForProgram(
    InterruptCheck check) {
  if (!IsLaunched())
    return BadInput(
        "this program was not started by `lockstep launch`; to run it alone, create the store "
        "\"local\"");
  ASSIGN_OR_RETURN(NodeOptions options, ReadNodeOptions("worker"));
  ASSIGN_OR_RETURN(auto self, Open(std::move(options), /*owns_process=*/false));
  self->is_interrupted_ = std::move(check);
  return self;
}

absl::Status JobConnections::CheckInterrupt() {
  if (!is_interrupted_ || Now() < next_interrupt_check_) return absl::OkStatus();
  next_interrupt_check_ = Now() + absl::Milliseconds(50);
  return is_interrupted_() ? Interrupted() : absl::OkStatus();
}

absl::StatusOr<proto::Control> JobConnections::NextInstruction() {
  while (true) {
    ASSIGN_OR_RETURN(std::optional<proto::Control> message, control_->Next(kLongestNap));
    if (message) return *std::move(message);
    RETURN_IF_ERROR(CheckInterrupt());
  }
}

absl::Status JobConnections::Leave() {
  proto::Control message;
  *message.mutable_heartbeat() = meter().ReadWithUsage();
  Tell(message);
  message.set_leaving(true);
  Tell(message);
  const std::optional<proto::Outcome> outcome =
      AwaitEnd(NodeTimeout(welcome().job()) + kTimeForTakeover);
  if (!outcome) return Failure("the scheduler did not answer this worker's leave");
  return outcome->exit_status() == 0 ? absl::OkStatus() : Failure(outcome->reason());
}

absl::Status JobConnections::Connect(const proto::Setup& setup, const Segment& own) {
  servers_.clear();
  send_status_ = absl::OkStatus();
  patience_ = NodeTimeout(setup.job()) + 3 * kTimeToReconnect;
  if (setup.servers().empty()) return Failure("the setup has no server");
  for (const proto::Address& address : setup.servers()) {
    const std::string& host =
        address.host().empty() ? control_->scheduler_address() : address.host();
    const std::string name =
        absl::StrCat("server ", address.rank(), " at ", Endpoint(host, address.port()));
    ASSIGN_OR_RETURN(const std::vector<std::string> addresses, InContext(name, Resolve(host)));
    ASSIGN_OR_RETURN(Socket socket, Socket::Connect(network_, addresses.front(), address.port(),
                                                    TensorSocketOptions(setup.job())));
    servers_.push_back({name, std::move(socket), {}});
  }
  return Greet(setup, own);
}

absl::StatusOr<Exchange> JobConnections::AwaitAnswer(int server, absl::Time deadline) {
  Exchange answer;
  while (!Receive(server, answer)) {
    if (Now() > deadline)
      return Failure("cannot reach ", servers_[server].name,
                     ": it does not answer; is a firewall in the way?");
    RETURN_IF_ERROR(Check());
    Socket::Wait({{&servers_[server].socket}}, {{control_->fd()}}, deadline - Now());
  }
  return answer;
}

absl::Status JobConnections::Greet(const proto::Setup& setup, const Segment& own) {
  const absl::Time deadline = Now() + patience_;
  Exchange hello;
  hello.mutable_hello()->set_worker(welcome().rank());
  hello.mutable_hello()->set_incarnation(welcome().incarnation());
  hello.mutable_hello()->set_setup_generation(setup.generation());
  for (int i = 0; i < num_servers(); ++i) Send(i, hello);
  proto::Control message;
  proto::SetUp& report = *message.mutable_set_up();
  report.set_generation(setup.generation());
  report.set_why_no_shared_memory(own.why_private());
  for (int i = 0; i < num_servers(); ++i) {
    ASSIGN_OR_RETURN(const Exchange answer, AwaitAnswer(i, deadline));
    if (!own.is_shared() || answer.hello().memory_socket().empty()) continue;
    absl::StatusOr<MemoryOffer> offer = MemoryOffer::Make(answer.hello().memory_socket(), own);
    if (!offer.ok()) continue;
    Exchange share;
    share.mutable_share()->set_ticket(offer->ticket());
    share.mutable_share()->set_wants_shortcut(setup.kind() == proto::Ready::COLLECTIVES);
    Send(i, share);
    RETURN_IF_ERROR(AwaitAnswer(i, deadline).status());
    if (const absl::StatusOr<Bytes> memory = offer->Collect(); memory.ok()) {
      servers_[i].memory = *memory;
      if (share.share().wants_shortcut()) servers_[i].shortcut = Shortcut(offer->TakeConnection());
      report.set_servers_in_shared_memory(report.servers_in_shared_memory() + 1);
    } else {
      report.set_why_no_shared_memory(memory.status().message());
    }
  }
  if (send_status_.ok()) Tell(std::move(message));
  return send_status_;
}

void JobConnections::Send(int server, const Exchange& message, const Bytes& payload) {
  if (!payload.empty()) meter().AddTraffic(std::ssize(payload), std::ssize(payload));
  if (payload.empty() && servers_[server].shortcut.Send(message)) return;
  if (servers_[server].socket.Send("", message, payload) != SendResult::kQueued)
    send_status_.Update(Failure(servers_[server].name, " takes no more messages"));
}

std::optional<Bytes> JobConnections::Receive(int server, Exchange& message) {
  if (servers_[server].shortcut.Receive(message)) return Bytes();
  std::optional<Packet> packet = servers_[server].socket.Receive(message);
  if (!packet) return std::nullopt;
  if (!packet->payload.empty()) meter().AddTraffic(std::ssize(packet->payload), 0);
  return std::move(packet->payload);
}

absl::Status JobConnections::Wait() {
  RETURN_IF_ERROR(Check());
  RETURN_IF_ERROR(CheckInterrupt());
  RETURN_IF_ERROR(send_status_);
  if (Now() > next_reach_check_) {
    next_reach_check_ = Now() + absl::Milliseconds(500);
    // The scheduler tells of a lost server, but it may have to be replaced before it can.
    const absl::Duration limit = patience_ + kTimeForTakeover;
    for (Server& server : servers_) {
      if (server.socket.TimeClosed() > limit)
        return Failure("cannot reach ", server.name, " for ", DurationText(limit));
    }
  }
  std::vector<Socket*> sockets;
  std::vector<int> fds = wake_fds_;
  for (Server& server : servers_) {
    sockets.push_back(&server.socket);
    if (server.shortcut.is_open()) fds.push_back(server.shortcut.fd());
  }
  Socket::Wait(sockets, fds, kLongestNap);
  return absl::OkStatus();
}

}  // namespace lockstep
