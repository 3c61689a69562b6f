#include "protocol/layout.h"

#include <algorithm>
#include <set>
#include <tuple>

#include "base/text.h"

namespace lockstep {
namespace {

constexpr int64_t kMaxValues = int64_t{1} << 36;
constexpr int kMaxMetrics = 64;
// Below this a chunk's message costs more than its bytes do.
constexpr int64_t kMinChunkValues = 1 << 13;
// Enough chunks to keep several servers, and the network, busy during the backward pass.
constexpr int64_t kWantedChunks = 24;
// A job of many workers has as many slices, and up to as many servers, which all need a share. The
// number of servers itself must not count, since the norm for clipping is summed by chunks.
constexpr int64_t kChunksForEachSlice = 2;

}  // namespace

std::vector<proto::Metric> MetricsOf(const TensorSpecs& tensors, std::span<const double> sums,
                                     int64_t samples) {
  std::vector<proto::Metric> metrics;
  for (int i = 0; i < std::ssize(sums); ++i) {
    proto::Metric& metric = metrics.emplace_back();
    metric.set_name(tensors[i].name());
    metric.set_sum(sums[i]);
    const bool has_count = tensors[i].has_count() && i + 1 < std::ssize(sums);
    metric.set_count(has_count ? sums[++i] : static_cast<double>(samples));
  }
  return metrics;
}

void SetUnits(const google::protobuf::RepeatedPtrField<proto::Field>& fields,
              TensorSpecs& tensors) {
  for (const proto::Field& field : fields) {
    if (field.name() == "data" || field.deviation().empty()) continue;
    for (proto::TensorSpec& tensor : tensors) {
      if (tensor.unit_power() > 0) tensor.set_unit(field.deviation(0));
    }
  }
}

absl::Status CheckTable(const proto::TensorSpec& table) {
  if (table.shape_size() == 2 && CheckedNumValues(table.shape(), int64_t{1} << 44) > 0 &&
      table.shape(1) <= Layout::kMaxChunkValues)
    return absl::OkStatus();
  return BadInput("the table ", Quoted(table.name()),
                  " must have the shape [rows, width], with a width of up to ",
                  Layout::kMaxChunkValues, " and up to 2^44 values, not ",
                  ShapeText(table.shape()));
}

absl::Status CheckRowIds(const proto::TensorSpec& table, std::span<const int64_t> ids) {
  for (const int64_t id : ids) {
    if (id < 0 || id >= table.shape(0))
      return BadInput("the table ", Quoted(table.name()), " has ", Count(table.shape(0), "row"),
                      ", and none with the id ", id);
  }
  return absl::OkStatus();
}

absl::StatusOr<Layout> Layout::Make(const TensorSpecs& tensors, int slices) {
  Layout layout;
  layout.tensors_ = tensors;
  layout.slices_ = slices;
  std::set<std::string_view> names;
  std::tuple<bool, bool, int> last_order;
  int64_t end = 0;
  for (const proto::TensorSpec& tensor : tensors) {
    const std::optional<int64_t> values = CheckedNumValues(tensor.shape(), kMaxValues - end);
    if (!values) return BadInput("the model has more than ", kMaxValues, " parameters");
    const bool is_metric = tensor.kind() == proto::TensorSpec::METRIC;
    const bool is_table = tensor.kind() == proto::TensorSpec::TABLE;
    const std::tuple<bool, bool, int> order = {is_table, IsFrozenArray(tensor), tensor.kind()};
    if (*values == 0 || (is_metric && (*values != 1 || tensor.is_frozen())) || order < last_order ||
        !proto::TensorSpec::Kind_IsValid(tensor.kind()) ||
        (!is_metric && !names.insert(tensor.name()).second)) {
      return BadInput("the model's tensor ", Quoted(tensor.name()),
                      " is empty, repeated or out of order");
    }
    last_order = order;
    layout.num_metrics_ += is_metric ? 1 : 0;
    if (is_table) RETURN_IF_ERROR(CheckTable(tensor));
    layout.ranges_.push_back({end, end + (is_table ? 0 : *values)});
    end += RoundUp(layout.ranges_.back().size(), kAlignValues);
    if (is_table || tensor.is_frozen()) continue;
    layout.total_values_ = end;
    if (tensor.kind() < proto::TensorSpec::WEIGHT) layout.first_weight_ = end;
  }
  if (layout.total_values_ == 0 || layout.num_metrics_ > kMaxMetrics) {
    return BadInput("a model needs weights, and may have up to ", kMaxMetrics - 1, " metrics");
  }
  const int64_t wanted = std::max(kWantedChunks, kChunksForEachSlice * slices);
  const int64_t largest =
      std::clamp(CeilDiv(layout.total_values_, wanted), kMinChunkValues, kMaxChunkValues);
  layout.chunk_values_ =
      RoundUp(CeilDiv(layout.total_values_, CeilDiv(layout.total_values_, largest)), kAlignValues);
  layout.frozen_values_ = end - layout.total_values_;
  layout.num_blocks_ = static_cast<int>(layout.frozen_blocks().end);
  for (const proto::TensorSpec& tensor : tensors) {
    if (tensor.kind() != proto::TensorSpec::TABLE) continue;
    const int64_t blocks = CeilDiv(tensor.shape(0), BlockRows(tensor.shape(1)));
    if (layout.num_blocks_ + blocks > 1 << 24) return BadInput("the model's tables are too large");
    layout.table_blocks_.push_back(layout.num_blocks_);
    layout.num_blocks_ += static_cast<int>(blocks);
  }
  return layout;
}

Range Layout::BlockRange(int block) const {
  if (IsChunk(block)) return ChunkRange(block);
  const int64_t begin = total_values_ + (block - num_chunks()) * kMaxChunkValues;
  return {begin, std::min(begin + kMaxChunkValues, total_values_ + frozen_values_)};
}

int Layout::BlockOfRow(int table, int64_t row) const {
  return table_blocks_[table - tables().begin] +
         static_cast<int>(row / BlockRows(tensors_[table].shape(1)));
}

int Layout::ServerOfBlock(int block, int num_servers) const {
  return ServerOf(
      HoldsRows(block) ? block - *std::prev(std::ranges::upper_bound(table_blocks_, block)) : block,
      num_servers);
}

std::vector<Layout::Part> Layout::PartsOf(int block) const {
  if (HoldsRows(block)) {
    const auto first = std::prev(std::ranges::upper_bound(table_blocks_, block));
    const auto table = static_cast<int>(tables().begin + (first - table_blocks_.begin()));
    const int64_t width = tensors_[table].shape(1);
    const int64_t row = (block - *first) * BlockRows(width);
    return {{.tensor = table,
             .in_tensor = row * width,
             .size = std::min(BlockRows(width), tensors_[table].shape(0) - row) * width}};
  }
  const Range range = BlockRange(block);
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
