#include "kvstore/layout.h"

#include <algorithm>
#include <set>

#include "base/text.h"

namespace lockstep {
namespace {

constexpr int64_t kMaxValues = int64_t{1} << 36;
constexpr int kMaxMetrics = 64;
// Below this a chunk's message costs more than its bytes do.
constexpr int64_t kMinChunkValues = 1 << 13;
// Enough chunks to keep several servers, and the network, busy during the backward pass.
constexpr int64_t kWantedChunks = 24;

}  // namespace

absl::StatusOr<Layout> Layout::Make(const TensorSpecs& tensors) {
  Layout layout;
  layout.tensors_ = tensors;
  std::set<std::string_view> names;
  int last_kind = proto::TensorSpec::METRIC;
  for (const proto::TensorSpec& tensor : tensors) {
    const std::optional<int64_t> values =
        CheckedNumValues(tensor.shape(), kMaxValues - layout.total_values_);
    if (!values) return BadInput("the model has more than ", kMaxValues, " parameters");
    const bool is_metric = tensor.kind() == proto::TensorSpec::METRIC;
    if (*values == 0 || (is_metric && *values != 1) || tensor.kind() < last_kind ||
        !proto::TensorSpec::Kind_IsValid(tensor.kind()) ||
        (!is_metric && !names.insert(tensor.name()).second)) {
      return BadInput("the model's tensor ", Quoted(tensor.name()),
                      " is empty, repeated or out of order");
    }
    last_kind = tensor.kind();
    layout.num_metrics_ += is_metric ? 1 : 0;
    layout.ranges_.push_back({layout.total_values_, layout.total_values_ + *values});
    layout.total_values_ += RoundUp(*values, kAlignValues);
  }
  if (tensors.empty() || layout.num_metrics_ > kMaxMetrics) {
    return BadInput("a model needs weights, and may have up to ", kMaxMetrics - 1, " metrics");
  }
  const int64_t largest =
      std::clamp(CeilDiv(layout.total_values_, kWantedChunks), kMinChunkValues, kMaxChunkValues);
  layout.chunk_values_ =
      RoundUp(CeilDiv(layout.total_values_, CeilDiv(layout.total_values_, largest)), kAlignValues);
  return layout;
}

std::vector<Layout::Part> Layout::PartsOf(int chunk) const {
  const Range range = ChunkRange(chunk);
  std::vector<Part> parts;
  for (auto tensor = std::ranges::upper_bound(ranges_, range.begin, {}, &Range::end);
       tensor != ranges_.end() && tensor->begin < range.end; ++tensor) {
    const int64_t begin = std::max(range.begin, tensor->begin);
    parts.push_back({.tensor = static_cast<int>(tensor - ranges_.begin()),
                     .in_tensor = begin - tensor->begin,
                     .in_chunk = begin - range.begin,
                     .size = std::min(range.end, tensor->end) - begin});
  }
  return parts;
}

std::vector<int> Layout::ChunksOf(int server, int num_servers) const {
  std::vector<int> chunks;
  for (int chunk = server; chunk < num_chunks(); chunk += num_servers) chunks.push_back(chunk);
  return chunks;
}

}  // namespace lockstep
