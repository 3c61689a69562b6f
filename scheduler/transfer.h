#pragma once

#include <optional>
#include <set>
#include <vector>

#include "base/safetensors.h"
#include "kvstore/layout.h"

namespace lockstep {

// Walks through all chunks with only a few in flight, so that moving the weights to or from the
// servers neither fills memory nor holds up heartbeats.
class ChunkWindow {
 public:
  explicit ChunkWindow(int num_chunks = 0) : num_chunks_(num_chunks) {}

  // The next chunk to start on, if there is room.
  std::optional<int> Next();
  // False if `chunk` was not in flight.
  bool Finish(int chunk) { return in_flight_.erase(chunk) > 0; }
  bool done() const { return next_ == num_chunks_ && in_flight_.empty(); }

 private:
  int num_chunks_;
  int next_ = 0;
  std::set<int> in_flight_;
};

// Puts fetched chunks together into the tensors of a model file.
class ModelAssembler {
 public:
  explicit ModelAssembler(const Layout& layout) : layout_(layout), values_(layout.total_values()) {}

  void Add(int chunk, std::span<const float> values);
  StoredTensors Finish(int64_t steps) &&;

 private:
  const Layout& layout_;
  std::vector<float> values_;
};

}  // namespace lockstep
