#include "server/worker_port.h"

#include "base/clock.h"
#include "kvstore/tensor_socket.h"

namespace lockstep {

using proto::Exchange;

WorkerPort::WorkerPort(const proto::Setup& setup, Socket socket, const Segment& weights,
                       ServerCore& core)
    : socket_(std::move(socket)), weights_(weights), core_(core) {
  for (const uint32_t incarnation : setup.worker_incarnations()) workers_.push_back({incarnation});
  if (!weights.is_shared()) return;
  if (absl::StatusOr<MemoryCounter> counter = MemoryCounter::Open(); counter.ok())
    counter_ = *std::move(counter);
}

bool WorkerPort::ReceiveOne(ServerCore::Effects& effects) {
  Exchange message;
  std::optional<Packet> packet = socket_.Receive(message);
  if (!packet) return false;
  tcp_bytes_ += std::ssize(packet->payload);
  const auto known = ranks_.find(packet->peer);
  const bool understood = known != ranks_.end()
                              ? Handle(known->second, message, std::move(packet->payload), effects)
                              : message.has_hello() && Greet(packet->peer, message.hello());
  if (!understood) ++dropped_messages_;
  return true;
}

// Each incarnation of a worker gets one connection, so replaying its password later opens nothing.
bool WorkerPort::Greet(const std::string& peer, const Exchange::Hello& hello) {
  if (hello.worker() < 0 || hello.worker() >= std::ssize(workers_)) return false;
  Worker& worker = workers_[hello.worker()];
  if (hello.incarnation() != worker.incarnation || !worker.peer.empty()) return false;
  worker.peer = peer;
  ranks_[peer] = hello.worker();
  Exchange answer;
  answer.mutable_hello()->set_memory_socket(counter_ ? counter_->name() : "");
  socket_.Send(peer, answer);
  return true;
}

bool WorkerPort::Handle(int rank, const Exchange& message, Bytes payload,
                        ServerCore::Effects& effects) {
  Worker& worker = workers_[rank];
  if (const Exchange::Push& push = message.push();
      message.has_push() && core_.layout().IsChunk(push.chunk())) {
    if (push.has_shared_offset()) {
      payload = SharedChunk(worker.gradients, push.shared_offset(),
                            core_.layout().ChunkBytes(push.chunk()));
    }
    core_.OnPush(rank, push, std::move(payload), MonotonicNow(), effects);
  } else if (message.has_pull()) {
    core_.OnPull(rank, message.pull(), effects);
  } else if (message.has_share() && counter_) {
    worker.gradients = counter_->Trade(message.share().ticket(), weights_).value_or(Bytes());
    Exchange answer;
    answer.mutable_share();
    socket_.Send(worker.peer, answer);
  } else {
    return false;
  }
  return true;
}

void WorkerPort::Send(const ServerCore::Effects::ToWorker& send) {
  tcp_bytes_ += std::ssize(send.payload);
  // If the worker has gone, the scheduler notices.
  socket_.Send(workers_[send.worker].peer, send.message, send.payload);
}

void WorkerPort::AddCounts(proto::Heartbeat& progress) {
  progress.set_dropped_messages(progress.dropped_messages() + dropped_messages_ +
                                socket_.counts().malformed);
  progress.set_refused_connections(socket_.counts().refusals);
  progress.set_tcp_bytes(tcp_bytes_);
}

}  // namespace lockstep
