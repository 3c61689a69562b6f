#pragma once

#include <optional>
#include <set>

#include "scheduler/snapshot.h"

namespace lockstep {

// Walks through all blocks with only a few in flight, so that moving the weights to or from the
// servers does not fill memory.
class BlockWindow {
 public:
  explicit BlockWindow(int num_blocks = 0) : num_blocks_(num_blocks) {}

  // The next block to start on, if there is room.
  std::optional<int> Next() {
    constexpr size_t kBlocksInFlight = 8;
    if (next_ == num_blocks_ || in_flight_.size() == kBlocksInFlight) return std::nullopt;
    in_flight_.insert(next_);
    return next_++;
  }
  // False if `block` was not in flight.
  bool Finish(int block) { return in_flight_.erase(block) > 0; }
  const std::set<int>& in_flight() const { return in_flight_; }
  bool done() const { return next_ == num_blocks_ && in_flight_.empty(); }

  void Serialize(Snapshot& snapshot) { snapshot(num_blocks_, next_, in_flight_); }

 private:
  int num_blocks_;
  int next_ = 0;
  std::set<int> in_flight_;
};

}  // namespace lockstep
