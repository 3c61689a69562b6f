#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "base/bytes.h"
#include "kvstore/layout.h"
#include "kvstore/tree.h"

namespace lockstep {

// A worker's bookkeeping of pushes and pulls, without I/O.
//
// One pull is under way at a time. Pulling version t + 1 opens step t for pushes, and each chunk
// that arrives is the receipt for that chunk's pushes.
//
// Flow control: all workers push chunks in the same order, the last chunk first. A worker has
// credit for a server's first few rounds in that order that are not finished. The oldest round
// therefore always has room for every slice, and a server holds a bounded number of rounds.
class ClientCore {
 public:
  struct Push {
    int64_t step = 0;
    int chunk = 0;
    TreeNode node;
  };

  // `credit_rounds` has an entry for each server.
  ClientCore(const Layout& layout, std::vector<int> credit_rounds);

  // The previous pull must be complete.
  void StartPull(int64_t version);
  int64_t version() const { return version_; }  // -1 before the first pull.
  bool pull_complete() const { return missing_ == 0; }

  // The pulled values of `chunk`, or nothing if they have not arrived.
  const Bytes& weights(int chunk) const { return chunks_[chunk].weights; }

  // Queues a contribution to step version() - 1.
  void Offer(int chunk, TreeNode node) { queued_.emplace(chunk, node); }

  bool has_queued_pushes() const { return !queued_.empty(); }

  // Takes the pushes that have credit, early layers first.
  std::vector<Push> TakeSendable();

  // These return false for a message that fits no pull.
  bool OnWeights(int server, int chunk, int64_t version, Bytes values);
  bool OnCredit(int server, int chunk, int64_t step);

 private:
  struct Chunk {
    Bytes weights;
    bool round_finished = true;
  };

  int num_servers() const { return static_cast<int>(credit_rounds_.size()); }
  bool Serves(int server, int chunk) const;
  int LowestChunkWithCredit(int server) const;

  const Layout& layout_;
  const std::vector<int> credit_rounds_;
  std::vector<Chunk> chunks_;
  std::multimap<int, TreeNode> queued_;
  int64_t version_ = -1;
  int missing_ = 0;
};

}  // namespace lockstep
