#include "client/slice_sums.h"

#include <algorithm>
#include <numeric>

namespace lockstep {

SliceSums::SliceSums(const Layout& layout, Client& client, const std::vector<SliceOwner>& owners)
    : layout_(layout), client_(client) {
  for (const TreeNode node : NodesToPush(owners)) {
    const std::vector<int> slices = MySlicesIn(node, owners);
    const std::vector<int> adds = AddsAfterEach(slices);
    int depth = 0;
    for (size_t i = 0; i < slices.size(); ++i) {
      leaves_.push_back({slices[i], node, depth, adds[i], i + 1 == slices.size()});
      depth += 1 - adds[i];
    }
  }
}

void SliceSums::Start(int index) {
  if (index == 0 || leaves_[index - 1].is_last) {
    is_used_.assign(layout_.tensors().size(), false);
    metrics_.Clear();
  }
  leaf_ = leaves_[index];
  is_settled_.assign(layout_.tensors().size(), false);
  unsettled_.clear();
  for (int chunk = 0; chunk < layout_.num_chunks(); ++chunk)
    unsettled_.push_back(static_cast<int>(layout_.PartsOf(chunk).size()) + (chunk == 0 ? 1 : 0));
}

void SliceSums::SetOptimizers(std::vector<proto::Optimizer> optimizers, std::vector<int> groups) {
  optimizers_ = std::move(optimizers);
  groups_ = std::move(groups);
}

bool SliceSums::Write(int tensor, std::span<const float> values, float scale) {
  if (is_settled_[tensor]) return false;
  std::ranges::transform(values, &Buffer(leaf_.depth)[layout_.TensorRange(tensor).begin],
                         [scale](float value) { return value * scale; });
  is_used_[tensor] = true;
  Settle(tensor);
  client_.Flush();
  return true;
}

void SliceSums::Settle(int tensor) {
  is_settled_[tensor] = true;
  const Range range = layout_.TensorRange(tensor);
  for (auto chunk = static_cast<int>((range.end - 1) / layout_.chunk_values());
       chunk >= range.begin / layout_.chunk_values(); --chunk) {
    if (--unsettled_[chunk] == 0) FinishChunk(chunk);
  }
}

void SliceSums::EndWeights() {
  for (auto tensor = static_cast<int>(layout_.tables().begin); tensor-- > 0;) {
    if (layout_.tensors()[tensor].kind() == proto::TensorSpec::WEIGHT) SettleAsUnused(tensor);
  }
  client_.Flush();
}

void SliceSums::SettleAsUnused(int tensor) {
  if (is_settled_[tensor]) return;
  std::ranges::fill(
      Buffer(leaf_.depth)
          .subspan(layout_.TensorRange(tensor).begin, layout_.TensorRange(tensor).size()),
      0);
  Settle(tensor);
}

void SliceSums::EndSlice() {
  for (auto tensor = static_cast<int>(layout_.tables().begin); tensor-- > 0;)
    SettleAsUnused(tensor);
  if (!layout_.tables().empty()) {
    proto::Exchange::Push push = PushOf(kRowsChunk, {leaf_.slice, 0});
    std::vector<int> tables(layout_.tables().size());
    std::iota(tables.begin(), tables.end(), layout_.tables().begin);
    Describe(tables, push);
    client_.Offer(std::move(push));
  }
  FinishChunk(0);
  client_.Flush();
}

void SliceSums::Describe(const std::vector<int>& tensors, proto::Exchange::Push& push) const {
  push.set_samples(samples_);
  // The first group always goes along, since its rate is the one that the log reports.
  std::vector<int> sent = {0};
  for (const int tensor : tensors) {
    const int group = tensor < std::ssize(groups_) ? groups_[tensor] : -1;
    if (group >= 0 && std::ranges::count(sent, group) == 0) sent.push_back(group);
    push.add_groups(group < 0 ? -1
                              : static_cast<int>(std::ranges::find(sent, group) - sent.begin()));
  }
  for (const int group : sent)
    *push.add_optimizers() =
        group < std::ssize(optimizers_) ? optimizers_[group] : proto::Optimizer();
}

void SliceSums::FinishChunk(int chunk) {
  const Range range = layout_.ChunkRange(chunk);
  for (int depth = leaf_.depth; depth > leaf_.depth - leaf_.adds; --depth) {
    float* left = &Buffer(depth - 1)[range.begin];
    std::transform(left, left + range.size(), &Buffer(depth)[range.begin], left, std::plus());
  }
  if (!leaf_.is_last) return;
  proto::Exchange::Push push = PushOf(chunk, leaf_.node);
  std::vector<int> tensors;
  for (const Layout::Part& part : layout_.PartsOf(chunk)) {
    tensors.push_back(part.tensor);
    if (!is_used_[part.tensor] && part.tensor >= layout_.num_metrics())
      push.add_unused(part.tensor);
  }
  Describe(tensors, push);
  if (chunk == 0) *push.mutable_metrics() = metrics_;
  client_.Offer(std::move(push));
}

}  // namespace lockstep
