#include "kvstore/client.h"

#include "job/job.h"
#include "kvstore/row_list.h"
#include "kvstore/tensor_socket.h"

namespace lockstep {
namespace {

using proto::Exchange;

// What a server may have to hold of pushes that came over TCP.
constexpr int64_t kWindowBytes = 32 << 20;
constexpr int kFewestCreditRounds = 2;

// Whole pages, so that a device can pin one buffer without its neighbours.
int64_t BufferValues(const Layout& layout) { return RoundUp(layout.total_values(), 1024); }

}  // namespace

absl::StatusOr<std::unique_ptr<Client>> Client::Make(const ServerLinks::Worker& worker,
                                                     const Layout& layout, const proto::Job& job,
                                                     int num_slices) {
  // Each tree node has the buffer of its first slice. Only those in use ever get pages.
  ASSIGN_OR_RETURN(
      Segment gradients,
      Segment::Make(num_slices * BufferValues(layout) * sizeof(float), SharesMemory(job)));
  return std::unique_ptr<Client>(new Client(worker, layout, job, std::move(gradients)));
}

Client::Client(const ServerLinks::Worker& worker, const Layout& layout, const proto::Job& job,
               Segment gradients)
    : worker_(worker),
      layout_(layout),
      staleness_(Staleness(job)),
      compressor_(EncodingNamed(job.gc_type()).value_or(proto::Encoding::FLOAT32),
                  static_cast<float>(job.gc_threshold())),
      gradients_(std::move(gradients)) {}

absl::Status Client::Connect(const proto::Setup& setup) {
  links_.reset();
  ASSIGN_OR_RETURN(links_, ServerLinks::Connect(worker_, setup, gradients_));
  const int64_t round_bytes =
      layout_.chunk_values() * int64_t{sizeof(float)} * std::max(1, setup.num_workers());
  credit_rounds_.clear();
  ranks_.clear();
  for (int server = 0; server < links_->size(); ++server) {
    const bool shares = !links_->memory(server).empty() && !compressor_.is_on();
    credit_rounds_.push_back(shares
                                 ? layout_.num_chunks()
                                 : std::max<int>(kFewestCreditRounds, kWindowBytes / round_bytes));
    ranks_.push_back(setup.servers(server).rank());
  }
  Follow({});
  proto::Control message;
  *message.mutable_set_up() = links_->report();
  worker_.control.Send(std::move(message));
  return absl::OkStatus();
}

void Client::Follow(const proto::Plan& plan) {
  core_.emplace(layout_, ClientCore::Options{plan.generation(), plan.start_step(), staleness_,
                                             credit_rounds_});
  row_answers_.assign(credit_rounds_.size(), {});
}

absl::Status Client::Pull(int64_t version) {
  if (version == core_->version()) return absl::OkStatus();
  RETURN_IF_ERROR(AwaitPull());
  SendPull(core_->StartPull(version));
  return absl::OkStatus();
}

void Client::SendPull(Exchange pull) {
  for (int server = 0; server < std::min(links_->size(), layout_.num_chunks()); ++server) {
    pull.mutable_pull()->set_shared(!links_->memory(server).empty());
    links_->Send(server, pull);
  }
}

absl::Status Client::AwaitServer(int server, absl::FunctionRef<bool()> done) {
  if (!done()) Pump();
  if (done()) return absl::OkStatus();
  worker_.meter.SetActivity(proto::Heartbeat::WAITING, ranks_[server]);
  while (!done()) RETURN_IF_ERROR(Idle(absl::Milliseconds(100)));
  worker_.meter.SetActivity(proto::Heartbeat::COMPUTE);
  return absl::OkStatus();
}

absl::StatusOr<std::span<const float>> Client::AwaitChunk(int chunk) {
  RETURN_IF_ERROR(AwaitServer(Layout::ServerOf(chunk, links_->size()),
                              [&] { return !core_->weights(chunk).empty(); }));
  return core_->weights(chunk).floats();
}

absl::Status Client::AwaitPull() {
  for (int chunk = 0; !core_->pull_complete(); ++chunk) RETURN_IF_ERROR(AwaitChunk(chunk).status());
  return absl::OkStatus();
}

absl::Status Client::PullRows(int table, std::span<const int64_t> ids, int64_t version,
                              std::span<float> rows) {
  const RowList list(ids, layout_.tensors()[table].shape(1), links_->size());
  for (const RowList::Message& part : list.messages()) {
    Exchange message = core_->NewMessage();
    Exchange::Rows& request = *message.mutable_row_pull();
    request.set_table(table);
    request.mutable_ids()->Assign(list.IdsOf(part).begin(), list.IdsOf(part).end());
    request.set_version(version);
    request.set_oldest(core_->OldestFor(version));
    links_->Send(part.server, message);
  }
  for (const RowList::Message& part : list.messages()) {
    std::deque<Bytes>& answers = row_answers_[part.server];
    RETURN_IF_ERROR(AwaitServer(part.server, [&] { return !answers.empty(); }));
    if (!list.Spread(part, answers.front(), rows))
      return Failure("server ", ranks_[part.server], " sent other rows than were asked for");
    answers.pop_front();
  }
  return absl::OkStatus();
}

void Client::BeginPushes() {
  if (std::optional<Exchange> pull = core_->BeginPushes()) SendPull(*std::move(pull));
}

std::span<float> Client::GradientOf(TreeNode node) const {
  return gradients_.floats().subspan(node.first * BufferValues(layout_), layout_.total_values());
}

void Client::Offer(Exchange::Push push) {
  // The next slice's rows must not overtake it, and an asynchronous buffer is soon written again.
  const bool is_urgent = push.chunk() == kRowsChunk || staleness_ > 0;
  core_->Offer(std::move(push));
  if (is_urgent) Pump();
}

void Client::PushRows(int table, std::span<const int64_t> ids, std::span<const float> gradients) {
  const RowList list(ids, layout_.tensors()[table].shape(1), links_->size());
  const std::vector<Bytes> payloads = list.Sum(gradients);
  for (size_t i = 0; i < payloads.size(); ++i) {
    if (payloads[i].empty()) continue;
    const RowList::Message& part = list.messages()[i];
    Exchange message = core_->NewMessage();
    message.mutable_row_gradients()->set_table(table);
    message.mutable_row_gradients()->mutable_ids()->Assign(list.IdsOf(part).begin(),
                                                           list.IdsOf(part).end());
    links_->Send(part.server, message, payloads[i]);
  }
}

void Client::Pump() {
  Exchange message;
  for (int server = 0; server < links_->size(); ++server) {
    while (std::optional<Bytes> values = links_->Receive(server, message)) {
      const Exchange::Weights& weights = message.weights();
      if (weights.has_shared_offset() && layout_.IsChunk(weights.chunk()))
        values = SharedChunk(links_->memory(server), weights.shared_offset(),
                             layout_.ChunkBytes(weights.chunk()));
      if (message.has_row_values() && message.generation() == core_->NewMessage().generation()) {
        row_answers_[server].push_back(*std::move(values));
      } else if (!core_->Take(server, message, *std::move(values))) {
        worker_.meter.AddDroppedMessage();
      }
    }
  }
  for (Exchange& push : core_->TakeSendable()) SendPush(std::move(push));
}

void Client::SendPush(Exchange message) {
  Exchange::Push& push = *message.mutable_push();
  if (push.chunk() == kRowsChunk) {
    for (int server = 0; server < links_->size(); ++server) links_->Send(server, message);
    return;
  }
  const size_t offset =
      (push.first_slice() * BufferValues(layout_) + layout_.ChunkRange(push.chunk()).begin) *
      sizeof(float);
  const int server = Layout::ServerOf(push.chunk(), links_->size());
  Bytes payload = gradients_.bytes().Part(offset, layout_.ChunkBytes(push.chunk()));
  if (compressor_.is_on() || staleness_ > 0) {
    payload = compressor_.Encode(payload.floats(), layout_.ValuesBeforeWeights(push.chunk()),
                                 residuals_[{push.first_slice(), push.chunk()}],
                                 *push.mutable_encoding());
  } else if (!links_->memory(server).empty()) {
    push.set_shared_offset(offset);
    payload = {};
  }
  links_->Send(server, message, payload);
}

absl::Status Client::Idle(absl::Duration timeout) {
  RETURN_IF_ERROR(links_->Wait(timeout));
  Pump();
  return absl::OkStatus();
}

}  // namespace lockstep
