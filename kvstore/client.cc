#include "kvstore/client.h"

#include <algorithm>

#include "base/clock.h"
#include "base/text.h"
#include "kvstore/tensor_socket.h"
#include "net/address.h"

namespace lockstep {
namespace {

using proto::Exchange;

// What a server may have to hold of pushes that came over TCP.
constexpr int64_t kWindowBytes = 32 << 20;
constexpr int kFewestCreditRounds = 2;

// Whole pages, so that a device can pin one buffer without its neighbours.
int64_t BufferValues(const Layout& layout) { return RoundUp(layout.total_values(), 1024); }

// The answer must come by `deadline`.
absl::StatusOr<Exchange> AwaitAnswer(Socket& socket, absl::Time deadline) {
  Exchange answer;
  while (!socket.Receive(answer)) {
    if (MonotonicNow() > deadline) return Failure("it does not answer; is a firewall in the way?");
    Socket::Wait({{&socket}}, {}, deadline - MonotonicNow());
    if (socket.counts().disconnects > 0) return Failure("it closed the connection");
  }
  return answer;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Client>> Client::Connect(Network& network, const Layout& layout,
                                                        const proto::Setup& setup, int rank,
                                                        const std::string& scheduler_address) {
  const proto::Job& job = setup.job();
  // Each tree node has the buffer of its first slice. Only those in use ever get pages.
  ASSIGN_OR_RETURN(Segment gradients,
                   Segment::Make(job.slices() * BufferValues(layout) * sizeof(float),
                                 job.transport() != proto::Job::tcp));
  std::unique_ptr<Client> client(new Client(layout, std::move(gradients)));
  for (const proto::Address& address : setup.servers()) {
    const std::string& host = address.host().empty() ? scheduler_address : address.host();
    const std::string name =
        absl::StrCat("server ", client->num_servers(), " at ", Endpoint(host, address.port()));
    ASSIGN_OR_RETURN(const std::vector<std::string> addresses, InContext(name, Resolve(host)));
    ASSIGN_OR_RETURN(Socket socket, Socket::Connect(network, addresses.front(), address.port(),
                                                    TensorSocketOptions(job)));
    client->servers_.push_back({name, std::move(socket), {}});
  }
  RETURN_IF_ERROR(client->Greet(setup, rank));

  const int64_t round_bytes =
      layout.chunk_values() * int64_t{sizeof(float)} * setup.worker_incarnations_size();
  std::vector<int> credit_rounds;
  for (const Server& server : client->servers_) {
    const bool shares = !server.memory.empty();
    credit_rounds.push_back(shares
                                ? layout.num_chunks()
                                : std::max<int>(kFewestCreditRounds, kWindowBytes / round_bytes));
    client->report_.set_servers_in_shared_memory(client->report_.servers_in_shared_memory() +
                                                 (shares ? 1 : 0));
  }
  client->core_.emplace(layout, std::move(credit_rounds));
  return client;
}

absl::Status Client::Greet(const proto::Setup& setup, int rank) {
  const absl::Time deadline = MonotonicNow() + absl::Seconds(setup.job().node_timeout());
  Exchange hello;
  hello.mutable_hello()->set_worker(rank);
  hello.mutable_hello()->set_incarnation(setup.worker_incarnations(rank));
  for (int i = 0; i < num_servers(); ++i) Send(i, hello);
  report_.set_why_no_shared_memory(gradients_.why_private());
  for (int i = 0; i < num_servers(); ++i) {
    Server& server = servers_[i];
    const std::string context = "cannot reach " + server.name;
    ASSIGN_OR_RETURN(Exchange answer, InContext(context, AwaitAnswer(server.socket, deadline)));
    if (!gradients_.is_shared() || answer.hello().memory_socket().empty()) continue;
    const absl::StatusOr<MemoryOffer> offer =
        MemoryOffer::Make(answer.hello().memory_socket(), gradients_);
    if (!offer.ok()) continue;
    Exchange share;
    share.mutable_share()->set_ticket(offer->ticket());
    Send(i, share);
    ASSIGN_OR_RETURN(answer, InContext(context, AwaitAnswer(server.socket, deadline)));
    const absl::StatusOr<Bytes> memory = offer->Collect();
    if (memory.ok()) {
      server.memory = *memory;
    } else {
      report_.set_why_no_shared_memory(memory.status().message());
    }
  }
  return send_status_;
}

std::span<float> Client::GradientOf(TreeNode node) const {
  return gradients_.floats().subspan(node.first * BufferValues(layout_), layout_.total_values());
}

void Client::StartPull(int64_t version) {
  core_->StartPull(version);
  Exchange message;
  message.mutable_pull()->set_version(version);
  for (int i = 0; i < std::min(num_servers(), layout_.num_chunks()); ++i) {
    message.mutable_pull()->set_shared(!servers_[i].memory.empty());
    Send(i, message);
  }
}

void Client::Pump() {
  Exchange message;
  for (int i = 0; i < num_servers(); ++i) {
    while (const std::optional<Packet> packet = servers_[i].socket.Receive(message))
      Take(i, message, packet->payload);
  }
  for (const auto& [step, chunk, node] : core_->TakeSendable()) {
    message.Clear();
    Exchange::Push& push = *message.mutable_push();
    push.set_step(step);
    push.set_chunk(chunk);
    push.set_first_slice(node.first);
    push.set_level(node.level);
    const size_t offset =
        (node.first * BufferValues(layout_) + layout_.ChunkRange(chunk).begin) * sizeof(float);
    const int server = Layout::ServerOf(chunk, num_servers());
    if (servers_[server].memory.empty()) {
      Send(server, message, gradients_.bytes().Part(offset, layout_.ChunkBytes(chunk)));
    } else {
      push.set_shared_offset(offset);
      Send(server, message);
    }
  }
}

absl::Status Client::Wait(int wake_fd, absl::Duration timeout) {
  RETURN_IF_ERROR(send_status_);
  std::vector<Socket*> sockets;
  for (Server& server : servers_) {
    if (server.socket.counts().disconnects > 0)
      return Failure("lost the connection to ", server.name);
    sockets.push_back(&server.socket);
  }
  Socket::Wait(sockets, {{wake_fd}}, timeout);
  Pump();
  return absl::OkStatus();
}

void Client::Take(int server, const Exchange& message, const Bytes& payload) {
  bool fits = false;
  tcp_bytes_ += std::ssize(payload);
  if (message.has_credit()) {
    fits = core_->OnCredit(server, message.credit().chunk(), message.credit().step());
  } else if (const Exchange::Weights& weights = message.weights();
             message.has_weights() && layout_.IsChunk(weights.chunk())) {
    fits = core_->OnWeights(server, weights.chunk(), weights.version(),
                            weights.has_shared_offset()
                                ? SharedChunk(servers_[server].memory, weights.shared_offset(),
                                              layout_.ChunkBytes(weights.chunk()))
                                : payload);
  }
  if (!fits) ++dropped_messages_;
}

void Client::Send(int server, const Exchange& message, const Bytes& payload) {
  tcp_bytes_ += std::ssize(payload);
  if (servers_[server].socket.Send("", message, payload) != SendResult::kQueued) {
    send_status_.Update(Failure(servers_[server].name, " takes no more messages"));
  }
}

}  // namespace lockstep
