#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <span>
#include <vector>

#include "base/shape.h"
#include "base/status.h"
#include "proto/tensor.pb.h"

namespace lockstep {

using TensorSpecs = google::protobuf::RepeatedPtrField<proto::TensorSpec>;

// A metric's value, from its sum over some samples.
inline double MetricValue(const proto::TensorSpec& metric, double sum, double samples) {
  const double mean = sum / samples * std::pow(metric.unit(), metric.unit_power());
  return metric.report_root() ? std::sqrt(mean) : mean;
}

// The metrics among the first `tensors`, from their `sums` over so many samples.
std::vector<proto::Metric> MetricsOf(const TensorSpecs& tensors, std::span<const double> sums,
                                     int64_t samples);
// Makes metrics come out in the label's own unit, if `fields` say that it is scaled.
void SetUnits(const google::protobuf::RepeatedPtrField<proto::Field>& fields, TensorSpecs& tensors);

// If the loss has a count, the gradient is divided by what the samples count for. Pushes give that
// in whole parts of a sample, which add up alike in any order.
inline constexpr double kCountedPerSample = int64_t{1} << 36;

// Whether it lies behind the chunks, in a frozen block.
inline bool IsFrozenArray(const proto::TensorSpec& tensor) {
  return tensor.is_frozen() && tensor.kind() != proto::TensorSpec::TABLE;
}

inline bool AllFinite(std::span<const float> values) {
  return std::ranges::all_of(values, [](float value) { return std::isfinite(value); });
}

// Adds `metric` to the entry of its name, which it makes unless there are too many.
inline void AddMetric(const proto::Metric& metric,
                      google::protobuf::RepeatedPtrField<proto::Metric>& metrics) {
  constexpr int kMostMetrics = 256;
  const auto same = std::ranges::find(metrics, metric.name(), &proto::Metric::name);
  if (same != metrics.end()) {
    same->set_sum(same->sum() + metric.sum());
    same->set_count(same->count() + metric.count());
  } else if (metrics.size() < kMostMetrics) {
    *metrics.Add() = metric;
  }
}

// Tables are dealt out to the servers in blocks of this many rows.
inline int64_t BlockRows(int64_t width) { return std::max<int64_t>(1, (1 << 16) / width); }
inline int ServerOfRow(int64_t row, int64_t width, int num_servers) {
  return static_cast<int>(row / BlockRows(width) % num_servers);
}
absl::Status CheckTable(const proto::TensorSpec& table);
absl::Status CheckRowIds(const proto::TensorSpec& table, std::span<const int64_t> ids);

// The number by which a push names a server's share of all tables.
inline constexpr int kRowsChunk = -1;

// Where a model's tensors lie in one array of floats, and how that array is cut into chunks.
//
// Metrics come first, then running statistics, then weights in the order of the forward pass. So
// the backward pass fills the array from its end, and chunk 0, which holds all metrics, is the last
// to leave. Boundaries depend on the model and on the job's slices, and not on its nodes.
//
// Frozen tensors follow the last chunk, and tables lie outside the array. Loading and saving go by
// blocks: the chunks, stretches of the frozen tensors, and then runs of each table's rows.
class Layout {
 public:
  static constexpr int64_t kAlignValues = 16;
  static constexpr int64_t kMaxChunkValues = 1 << 18;

  // The part of one tensor that lies in a chunk.
  struct Part {
    int tensor = 0;
    int64_t in_tensor = 0;
    int64_t in_chunk = 0;
    int64_t size = 0;
  };

  // `tensors` are sorted by kind, but for frozen ones, which come between weights and tables.
  static absl::StatusOr<Layout> Make(const TensorSpecs& tensors, int slices = 1);

  const TensorSpecs& tensors() const { return tensors_; }
  int slices() const { return slices_; }
  Range TensorRange(int tensor) const { return ranges_[tensor]; }
  int num_metrics() const { return num_metrics_; }
  int64_t total_values() const { return total_values_; }  // Of the chunks.
  int64_t frozen_values() const { return frozen_values_; }

  int num_chunks() const { return static_cast<int>(CeilDiv(total_values_, chunk_values_)); }
  bool IsChunk(int chunk) const { return chunk >= 0 && chunk < num_chunks(); }
  int64_t chunk_values() const { return chunk_values_; }  // The last chunk may be shorter.
  Range ChunkRange(int chunk) const {
    return {chunk * chunk_values_, std::min((chunk + 1) * chunk_values_, total_values_)};
  }
  Range frozen_blocks() const {
    return {num_chunks(), num_chunks() + CeilDiv(frozen_values_, kMaxChunkValues)};
  }
  bool HoldsRows(int block) const { return block >= frozen_blocks().end; }
  Range BlockRange(int block) const;  // Unless it holds rows.
  size_t ChunkBytes(int chunk) const { return ChunkRange(chunk).size() * sizeof(float); }

  // The gaps between a chunk's parts are padding, which is always 0. A table's block is one part.
  std::vector<Part> PartsOf(int block) const;
  // The values at the start of `chunk` that are metrics or statistics.
  int64_t ValuesBeforeWeights(int chunk) const {
    return std::clamp<int64_t>(first_weight_ - ChunkRange(chunk).begin, 0,
                               ChunkRange(chunk).size());
  }

  // The tensors that are tables.
  Range tables() const {
    return {std::ssize(ranges_) - std::ssize(table_blocks_), std::ssize(ranges_)};
  }
  int num_blocks() const { return num_blocks_; }
  int BlockOfRow(int table, int64_t row) const;
  int64_t BlockValues(int block) const {
    return HoldsRows(block) ? PartsOf(block)[0].size : BlockRange(block).size();
  }
  int ServerOfBlock(int block, int num_servers) const;

  // Chunks are of one size, so dealing them out in turn spreads the bytes evenly, and with them
  // each stretch of the backward pass.
  static int ServerOf(int chunk, int num_servers) { return chunk % num_servers; }
  std::vector<int> ChunksOf(int server, int num_servers) const;

 private:
  TensorSpecs tensors_;
  std::vector<Range> ranges_;
  int slices_ = 1;
  int num_metrics_ = 0;
  int64_t total_values_ = 0;
  int64_t frozen_values_ = 0;
  int64_t chunk_values_ = 1;
  int64_t first_weight_ = 0;
  std::vector<int> table_blocks_;  // The first of each table.
  int num_blocks_ = 0;
};

}  // namespace lockstep
