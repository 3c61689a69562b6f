#include "kvstore/client_core.h"

#include <glog/logging.h>

namespace lockstep {

using proto::Exchange;

Exchange::Push PushOf(int chunk, TreeNode node) {
  Exchange::Push push;
  push.set_chunk(chunk);
  push.set_first_slice(node.first);
  push.set_level(node.level);
  return push;
}

ClientCore::ClientCore(const Layout& layout, Options options)
    : layout_(layout), options_(std::move(options)), chunks_(layout.num_chunks()) {}

Exchange ClientCore::NewMessage() const {
  Exchange message;
  message.set_generation(options_.generation);
  return message;
}

Exchange ClientCore::StartPull(int64_t version) {
  CHECK(pull_complete());
  CHECK_GT(version, version_);
  version_ = oldest_pulled_ = version;
  missing_ = layout_.num_chunks();
  chunks_.assign(chunks_.size(), {.round_finished = !is_synchronous()});
  Exchange message = NewMessage();
  message.mutable_pull()->set_version(version);
  message.mutable_pull()->set_oldest(OldestFor(version));
  return message;
}

std::optional<Exchange> ClientCore::BeginPushes() {
  step_ = version_;
  staleness_ = static_cast<int>(version_ - oldest_pulled_);
  // An asynchronous worker pulls as late as it can, for the newest weights.
  return is_synchronous() ? std::optional(StartPull(step_ + 1)) : std::nullopt;
}

void ClientCore::Offer(Exchange::Push push) {
  const int chunk = push.chunk();
  // When a step is redone, some of its rounds are published already.
  if (is_synchronous() && chunk != kRowsChunk && !chunks_[chunk].weights.empty()) return;
  if (!push.has_step()) push.set_step(step_);
  if (staleness_ > 0) push.set_staleness(staleness_);
  queued_.emplace(chunk, std::move(push));
}

std::vector<Exchange> ClientCore::TakeSendable() {
  std::vector<Exchange> pushes;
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
    *pushes.emplace_back(NewMessage()).mutable_push() = std::move(entry->second);
    entry = queued_.erase(entry);
  }
  return pushes;
}

bool ClientCore::Take(int server, const Exchange& message, Bytes values) {
  if (message.generation() < options_.generation) return true;
  if (const Exchange::Credit& credit = message.credit(); message.has_credit()) {
    if (!Serves(server, credit.chunk())) return false;
    if (credit.step() == version_ - 1) chunks_[credit.chunk()].round_finished = true;
    return true;
  }
  const int chunk = message.weights().chunk();
  if (!message.has_weights() || !Serves(server, chunk) || message.weights().version() != version_ ||
      values.size() != layout_.ChunkBytes(chunk) || missing_ == 0 ||
      !chunks_[chunk].weights.empty())
    return false;
  chunks_[chunk] = {std::move(values), /*round_finished=*/true};
  oldest_pulled_ =
      std::min(oldest_pulled_, std::max(OldestFor(version_), message.weights().actual_version()));
  if (is_synchronous()) queued_.erase(chunk);
  --missing_;
  return true;
}

bool ClientCore::Serves(int server, int chunk) const {
  return layout_.IsChunk(chunk) && Layout::ServerOf(chunk, num_servers()) == server;
}

int ClientCore::LowestChunkWithCredit(int server) const {
  int credit = options_.credit_rounds[server];
  const int last = server + (layout_.num_chunks() - 1 - server) / num_servers() * num_servers();
  for (int chunk = last; chunk >= 0; chunk -= num_servers()) {
    if (!chunks_[chunk].round_finished && --credit == 0) return chunk;
  }
  return 0;
}

}  // namespace lockstep
