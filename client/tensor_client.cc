#include "client/tensor_client.h"

#include "client/row_list.h"
#include "job/job.h"
#include "protocol/half_pull.h"
#include "protocol/shared_values.h"

namespace lockstep {
namespace {

using proto::Exchange;

// Whole pages, so that a device can pin one buffer without its neighbours.
int64_t BufferValues(const Layout& layout) { return RoundUp(layout.total_values(), 1024); }

}  // namespace

TensorClient::TensorClient(Connections& connections, const Layout& layout, const Layout& tables,
                           const proto::Job& job, Segment buffers)
    : connections_(connections),
      layout_(layout),
      tables_(tables),
      staleness_(Staleness(job)),
      pulls_halves_(job.dtype() == "bfloat16"),
      compressor_(job),
      buffers_(std::move(buffers)) {}

size_t TensorClient::BufferBytes(const Layout& layout, int slices) {
  return slices * BufferValues(layout) * sizeof(float);
}

absl::Status TensorClient::Connect(const proto::Setup& setup) {
  servers_.clear();
  Reset(setup.generation(), 0);
  RETURN_IF_ERROR(connections_.Connect(setup, buffers_));
  num_workers_ = std::max(1, setup.num_workers());
  for (const proto::Address& address : setup.servers()) servers_.push_back({address.rank()});
  return absl::OkStatus();
}

void TensorClient::Reset(uint32_t generation, int64_t oldest) {
  generation_ = generation;
  oldest_ = oldest;
  step_ = pulled_version_ = -1;
  chunks_.assign(layout_.num_chunks(), {});
  missing_chunks_ = 0;
  queued_.clear();
  for (Server& server : servers_) server.row_answers.clear();
}

Exchange TensorClient::NewMessage() const {
  Exchange message;
  message.set_generation(generation_);
  return message;
}

absl::Status TensorClient::Pull(int64_t version) {
  if (version == step_) return absl::OkStatus();
  if (version != pulled_version_) {
    RETURN_IF_ERROR(AwaitPull());
    StartPull(version);
  }
  step_ = version;
  is_pushing_ = false;
  return absl::OkStatus();
}

void TensorClient::OpenStep(int64_t step) {
  step_ = step;
  is_pushing_ = false;
  BeginPushes();
}

std::vector<Bytes> TensorClient::Chunks() const {
  std::vector<Bytes> values;
  for (const Chunk& chunk : chunks_) values.push_back(chunk.weights);
  return values;
}

void TensorClient::StartPull(int64_t version) {
  pulled_version_ = oldest_pulled_ = version;
  missing_chunks_ = layout_.num_chunks();
  chunks_.assign(layout_.num_chunks(), {.is_round_finished = staleness_ > 0});
  Exchange message = NewMessage();
  message.mutable_pull()->set_version(version);
  message.mutable_pull()->set_oldest(OldestFor(version));
  for (int server = 0; server < std::min(num_servers(), layout_.num_chunks()); ++server) {
    message.mutable_pull()->set_shared(!connections_.MemoryOf(server).empty());
    connections_.Send(server, message);
  }
}

absl::Status TensorClient::AwaitServer(int server, absl::FunctionRef<bool()> done) {
  if (!done()) Pump();
  if (done()) return absl::OkStatus();
  connections_.meter().SetActivity(proto::Heartbeat::WAITING, servers_[server].rank);
  absl::Status status;
  while (status.ok() && !done()) status = Wait();
  // A script computes on even if the wait is cut short, and may get stuck there.
  connections_.meter().SetActivity(proto::Heartbeat::COMPUTE);
  return status;
}

absl::StatusOr<std::span<const float>> TensorClient::AwaitChunk(int chunk) {
  RETURN_IF_ERROR(AwaitServer(Layout::ServerOf(chunk, num_servers()),
                              [&] { return !chunks_[chunk].weights.empty(); }));
  return chunks_[chunk].weights.floats();
}

absl::Status TensorClient::AwaitPull() {
  for (int chunk = 0; missing_chunks_ > 0; ++chunk) RETURN_IF_ERROR(AwaitChunk(chunk).status());
  return absl::OkStatus();
}

absl::Status TensorClient::PullRows(int table, std::span<const int64_t> ids, int64_t version,
                                    std::span<float> rows) {
  const RowList list(ids, tables_.tensors()[table].shape(1), num_servers());
  for (const RowList::Message& part : list.messages()) {
    Exchange message = NewMessage();
    Exchange::Rows& request = *message.mutable_row_pull();
    request.set_table(table);
    request.mutable_ids()->Assign(list.IdsOf(part).begin(), list.IdsOf(part).end());
    request.set_version(version);
    request.set_oldest(OldestFor(version));
    connections_.Send(part.server, message);
  }
  for (const RowList::Message& part : list.messages()) {
    std::deque<Bytes>& answers = servers_[part.server].row_answers;
    RETURN_IF_ERROR(AwaitServer(part.server, [&] { return !answers.empty(); }));
    if (!list.Spread(part, answers.front(), rows))
      return Failure("server ", servers_[part.server].rank, " sent other rows than were asked for");
    answers.pop_front();
  }
  return absl::OkStatus();
}

absl::StatusOr<Bytes> TensorClient::PullFrozen(int block) {
  const int server = layout_.ServerOfBlock(block, num_servers());
  Exchange message = NewMessage();
  message.set_frozen_pull(block);
  connections_.Send(server, message);
  std::deque<Bytes>& answers = servers_[server].row_answers;
  RETURN_IF_ERROR(AwaitServer(server, [&] { return !answers.empty(); }));
  Bytes values = std::move(answers.front());
  answers.pop_front();
  if (std::ssize(values.floats()) == layout_.BlockValues(block)) return values;
  return Failure("server ", servers_[server].rank, " sent other weights than were asked for");
}

void TensorClient::BeginPushes() {
  // An asynchronous worker pulls as late as it can, for the newest weights.
  if (!std::exchange(is_pushing_, true) && staleness_ == 0) StartPull(step_ + 1);
}

std::span<float> TensorClient::Buffer(int slice) const {
  return buffers_.floats().subspan(slice * BufferValues(layout_), layout_.total_values());
}

void TensorClient::Push(int chunk, TreeNode node, Exchange::Push details) {
  // When a step is redone, some of its rounds are published already.
  if (staleness_ == 0 && chunk != kRowsChunk && !chunks_[chunk].weights.empty()) return;
  Exchange::Push& push = queued_.emplace(chunk, std::move(details))->second;
  push.set_step(step_);
  push.set_chunk(chunk);
  push.set_first_slice(node.first);
  push.set_level(node.level);
  if (oldest_pulled_ < step_) push.set_staleness(static_cast<int>(step_ - oldest_pulled_));
  // The next slice's rows must not overtake it, and an asynchronous buffer is soon written again.
  if (chunk == kRowsChunk || staleness_ > 0) Pump();
}

void TensorClient::PushRows(int table, std::span<const int64_t> ids,
                            std::span<const float> gradients) {
  const RowList list(ids, tables_.tensors()[table].shape(1), num_servers());
  const std::vector<Bytes> payloads = list.Sum(gradients);
  for (size_t i = 0; i < payloads.size(); ++i) {
    if (payloads[i].empty()) continue;
    const RowList::Message& part = list.messages()[i];
    Exchange message = NewMessage();
    message.mutable_row_gradients()->set_table(table);
    message.mutable_row_gradients()->mutable_ids()->Assign(list.IdsOf(part).begin(),
                                                           list.IdsOf(part).end());
    connections_.Send(part.server, message, payloads[i]);
  }
}

void TensorClient::Pump() {
  Exchange message;
  for (int server = 0; server < num_servers(); ++server) {
    while (std::optional<Bytes> values = connections_.Receive(server, message)) {
      if (message.generation() == generation_ && !Take(server, message, *std::move(values)))
        connections_.meter().AddDroppedMessage();
    }
  }
  std::vector<int> lowest(queued_.empty() ? 0 : num_servers(), -1);
  for (auto entry = queued_.begin(); entry != queued_.end();) {
    if (const int chunk = entry->first; chunk != kRowsChunk) {
      const int server = Layout::ServerOf(chunk, num_servers());
      if (lowest[server] < 0) lowest[server] = LowestChunkWithCredit(server);
      if (chunk < lowest[server]) {
        ++entry;
        continue;
      }
    }
    Send(std::move(queued_.extract(entry++).mapped()));
  }
}

bool TensorClient::Take(int server, const Exchange& message, Bytes values) {
  if (message.has_call()) return take_call && take_call(message.call(), server, values);
  if (message.has_row_values()) {
    servers_[server].row_answers.push_back(std::move(values));
    return true;
  }
  const Exchange::Weights& weights = message.weights();
  const int chunk = message.has_credit() ? message.credit().chunk() : weights.chunk();
  if (take_call && weights.version() != pulled_version_)
    return true;  // A script has left that round.
  if (!layout_.IsChunk(chunk) || Layout::ServerOf(chunk, num_servers()) != server) return false;
  if (message.has_credit()) {
    if (message.credit().step() == pulled_version_ - 1) chunks_[chunk].is_round_finished = true;
    return true;
  }
  if (pulls_halves_ && !values.empty()) values = ChunkOfHalfPull(layout_, chunk, values);
  if (weights.is_empty()) {
    static const Bytes kZeros = Bytes::Own(std::vector<float>(Layout::kMaxChunkValues));
    values = kZeros.Part(0, layout_.ChunkBytes(chunk));
  }
  if (weights.has_shared_offset())
    values = SharedValues(connections_.MemoryOf(server), weights.shared_offset(),
                          layout_.ChunkBytes(chunk));
  if (!message.has_weights() || weights.version() != pulled_version_ || missing_chunks_ == 0 ||
      values.size() != layout_.ChunkBytes(chunk) || !chunks_[chunk].weights.empty())
    return false;
  chunks_[chunk] = {std::move(values), /*is_round_finished=*/true};
  oldest_pulled_ =
      std::min(oldest_pulled_, std::max(OldestFor(pulled_version_), weights.actual_version()));
  if (staleness_ == 0) queued_.erase(chunk);
  --missing_chunks_;
  return true;
}

int TensorClient::LowestChunkWithCredit(int server) const {
  if (!connections_.MemoryOf(server).empty() && !compressor_.is_on()) return 0;
  int credit =
      connections_.CreditRounds(static_cast<int64_t>(layout_.ChunkBytes(0)) * num_workers_);
  const int last = server + (layout_.num_chunks() - 1 - server) / num_servers() * num_servers();
  for (int chunk = last; chunk >= 0; chunk -= num_servers()) {
    if (!chunks_[chunk].is_round_finished && --credit == 0) return chunk;
  }
  return 0;
}

void TensorClient::Send(Exchange::Push push) {
  const int chunk = push.chunk();
  Exchange message = NewMessage();
  Exchange::Push& header = *message.mutable_push() = std::move(push);
  if (chunk == kRowsChunk) {
    for (int server = 0; server < num_servers(); ++server) connections_.Send(server, message);
    return;
  }
  const size_t offset =
      (header.first_slice() * BufferValues(layout_) + layout_.ChunkRange(chunk).begin) *
      sizeof(float);
  const int server = Layout::ServerOf(chunk, num_servers());
  Bytes payload = buffers_.bytes().Part(offset, layout_.ChunkBytes(chunk));
  if (header.has_values() && header.values() == 0) {
    payload = {};
  } else if (compressor_.is_on() || staleness_ > 0) {
    payload =
        compressor_.Encode(payload.floats(), layout_.ValuesBeforeWeights(chunk),
                           residuals_[{header.first_slice(), chunk}], *header.mutable_encoding());
  } else if (!connections_.MemoryOf(server).empty()) {
    header.set_shared_offset(offset);
    payload = {};
  }
  connections_.Send(server, message, payload);
}

absl::Status TensorClient::Wait() {
  RETURN_IF_ERROR(connections_.Wait());
  Pump();
  return absl::OkStatus();
}

}  // namespace lockstep
