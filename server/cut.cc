#include "server/cut.h"

namespace lockstep {

bool CutKeeper::IsHeldAt(int64_t version) const {
  return version >= hold_ || (period_ > 0 && version / period_ > last_cut_ / period_);
}

bool CutKeeper::Allows(int chunk, int64_t version) const {
  // Past this, training waits for the checkpoint.
  constexpr int64_t kMostKeptBytes = 256 << 20;
  if (IsHeldAt(version)) return false;
  const bool must_keep =
      version >= last_cut_ &&
      (chunk == kRowsChunk || (unfetched_.contains(chunk) && !kept_.contains(chunk)));
  int64_t kept_bytes = kept_bytes_;
  for (const auto& [tensor, table] : model_.tables()) kept_bytes += table->kept_bytes();
  return !must_keep || kept_bytes < kMostKeptBytes;
}

void CutKeeper::BeforeUpdate(int chunk, int64_t version) {
  if (version != last_cut_ || unfetched_.empty()) return;
  if (chunk == kRowsChunk) {
    for (const auto& [tensor, table] : model_.tables()) table->KeepRows(true);
  }
  if (!unfetched_.contains(chunk)) return;
  kept_bytes_ += std::ssize((kept_[chunk] = model_.CopyOf(chunk, moments_)).values);
}

void CutKeeper::Make(const proto::Cut& cut) {
  hold_ = cut.last() ? cut.step() : INT64_MAX;
  last_cut_ = cut.step();
  generation_ = cut.generation();
  requested_.clear();
  kept_.clear();
  kept_bytes_ = 0;
  for (int block = 0; block < model_.layout().num_blocks(); ++block) {
    if (model_.Owns(block)) unfetched_.insert(block);
  }
  for (const auto& [tensor, table] : model_.tables()) table->KeepRows(false);
}

bool CutKeeper::Request(int block) {
  return unfetched_.contains(block) && requested_.insert(block).second;
}

std::vector<ModelShare::Copy> CutKeeper::TakeReady(
    const std::function<int64_t(int chunk)>& version_of) {
  std::vector<ModelShare::Copy> copies;
  std::erase_if(requested_, [&](int block) {
    const Layout& layout = model_.layout();
    if (!layout.frozen_blocks().Contains(block) &&
        version_of(layout.IsChunk(block) ? block : kRowsChunk) < last_cut_)
      return false;
    if (auto kept = kept_.extract(block)) {
      kept_bytes_ -= std::ssize(kept.mapped().values);
      copies.push_back(std::move(kept.mapped()));
    } else {
      copies.push_back(model_.CopyOf(block, moments_));
    }
    copies.back().block.set_generation(generation_);
    unfetched_.erase(block);
    return true;
  });
  return copies;
}

}  // namespace lockstep
