#include "kvstore/client_core.h"

#include <glog/logging.h>

namespace lockstep {

ClientCore::ClientCore(const Layout& layout, std::vector<int> credit_rounds)
    : layout_(layout), credit_rounds_(std::move(credit_rounds)), chunks_(layout.num_chunks()) {}

void ClientCore::StartPull(int64_t version) {
  CHECK(pull_complete());
  CHECK_GT(version, version_);
  version_ = version;
  missing_ = layout_.num_chunks();
  chunks_.assign(chunks_.size(), {.round_finished = false});
}

std::vector<ClientCore::Push> ClientCore::TakeSendable() {
  std::vector<Push> pushes;
  std::vector<int> lowest(queued_.empty() ? 0 : num_servers(), -1);
  for (auto entry = queued_.begin(); entry != queued_.end();) {
    const auto [chunk, node] = *entry;
    const int server = Layout::ServerOf(chunk, num_servers());
    if (lowest[server] < 0) lowest[server] = LowestChunkWithCredit(server);
    if (chunk < lowest[server]) {
      ++entry;
      continue;
    }
    pushes.push_back({version_ - 1, chunk, node});
    entry = queued_.erase(entry);
  }
  return pushes;
}

bool ClientCore::OnWeights(int server, int chunk, int64_t version, Bytes values) {
  if (!Serves(server, chunk) || version != version_ || values.size() != layout_.ChunkBytes(chunk) ||
      missing_ == 0 || !chunks_[chunk].weights.empty()) {
    return false;
  }
  chunks_[chunk] = {std::move(values), /*round_finished=*/true};
  queued_.erase(chunk);
  --missing_;
  return true;
}

bool ClientCore::OnCredit(int server, int chunk, int64_t step) {
  if (!Serves(server, chunk) || step != version_ - 1) return false;
  chunks_[chunk].round_finished = true;
  return true;
}

bool ClientCore::Serves(int server, int chunk) const {
  return layout_.IsChunk(chunk) && Layout::ServerOf(chunk, num_servers()) == server;
}

int ClientCore::LowestChunkWithCredit(int server) const {
  int credit = credit_rounds_[server];
  const int last = server + (layout_.num_chunks() - 1 - server) / num_servers() * num_servers();
  for (int chunk = last; chunk >= 0; chunk -= num_servers()) {
    if (!chunks_[chunk].round_finished && --credit == 0) return chunk;
  }
  return 0;
}

}  // namespace lockstep
