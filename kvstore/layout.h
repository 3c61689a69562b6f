#pragma once

#include <cmath>
#include <cstdint>
#include <vector>

#include "base/shape.h"
#include "base/status.h"
#include "proto/tensor.pb.h"

namespace lockstep {

using TensorSpecs = google::protobuf::RepeatedPtrField<proto::TensorSpec>;

// A metric's value, from its sum over some samples.
inline double MetricValue(const proto::TensorSpec& metric, double sum, int64_t samples) {
  const double mean = sum / static_cast<double>(samples);
  return metric.report_root() ? std::sqrt(mean) : mean;
}

// Where a model's tensors lie in one array of floats, and how that array is cut into chunks.
//
// Metrics come first, then running statistics, then weights in the order of the forward pass. So
// the backward pass fills the array from its end, and chunk 0, which holds all metrics, is the last
// to leave. Boundaries depend on the model alone.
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

  // `tensors` are sorted by kind.
  static absl::StatusOr<Layout> Make(const TensorSpecs& tensors);

  const TensorSpecs& tensors() const { return tensors_; }
  Range TensorRange(int tensor) const { return ranges_[tensor]; }
  int num_metrics() const { return num_metrics_; }
  int64_t total_values() const { return total_values_; }

  int num_chunks() const { return static_cast<int>(CeilDiv(total_values_, chunk_values_)); }
  bool IsChunk(int chunk) const { return chunk >= 0 && chunk < num_chunks(); }
  int64_t chunk_values() const { return chunk_values_; }  // The last chunk may be shorter.
  Range ChunkRange(int chunk) const {
    return {chunk * chunk_values_, std::min((chunk + 1) * chunk_values_, total_values_)};
  }
  size_t ChunkBytes(int chunk) const { return ChunkRange(chunk).size() * sizeof(float); }

  // The gaps between the parts are padding, which is always 0.
  std::vector<Part> PartsOf(int chunk) const;

  // Chunks are of one size, so dealing them out in turn spreads the bytes evenly, and with them
  // each stretch of the backward pass.
  static int ServerOf(int chunk, int num_servers) { return chunk % num_servers; }
  std::vector<int> ChunksOf(int server, int num_servers) const;

 private:
  TensorSpecs tensors_;
  std::vector<Range> ranges_;
  int num_metrics_ = 0;
  int64_t total_values_ = 0;
  int64_t chunk_values_ = 0;
};

}  // namespace lockstep
