#include "scheduler/transfer.h"

#include <algorithm>

#include "absl/strings/strip.h"

namespace lockstep {

std::optional<int> ChunkWindow::Next() {
  constexpr size_t kChunksInFlight = 8;
  if (next_ == num_chunks_ || in_flight_.size() == kChunksInFlight) return std::nullopt;
  in_flight_.insert(next_);
  return next_++;
}

void ModelAssembler::Add(int chunk, std::span<const float> values) {
  std::ranges::copy(values, values_.begin() + layout_.ChunkRange(chunk).begin);
}

StoredTensors ModelAssembler::Finish(int64_t steps) && {
  const Bytes all = Bytes::Own(std::move(values_));
  StoredTensors tensors;
  for (int i = layout_.num_metrics(); i < layout_.tensors().size(); ++i) {
    const proto::TensorSpec& spec = layout_.tensors()[i];
    const Range range = layout_.TensorRange(i);
    tensors[spec.name()] = {{spec.shape().begin(), spec.shape().end()},
                            {},
                            all.Part(range.begin * sizeof(float), range.size() * sizeof(float))};
    // PyTorch's BatchNorm keeps this count beside its statistics.
    if (std::string_view layer = spec.name(); absl::ConsumeSuffix(&layer, ".running_mean")) {
      tensors[absl::StrCat(layer, ".num_batches_tracked")] = {
          {}, {ElementType::kSigned, 8}, Bytes::Own(std::vector{steps})};
    }
  }
  return tensors;
}

}  // namespace lockstep
