#pragma once

#include <map>
#include <vector>

#include "base/bytes.h"
#include "kvstore/layout.h"
#include "kvstore/tree.h"
#include "proto/exchange.pb.h"

namespace lockstep {

proto::Exchange::Push PushOf(int chunk, TreeNode node);

// A worker's bookkeeping of pushes and pulls under one plan, without I/O.
//
// One pull is under way at a time. In a synchronous job the pull of version t + 1 starts before the
// pushes of step t, and each chunk that arrives is the receipt for that chunk's pushes.
//
// Flow control: all workers push chunks in the same order, the last chunk first. A worker has
// credit for a server's first few rounds in that order that are not finished. The oldest round
// therefore always has room for every slice, and a server holds a bounded number of rounds. In an
// asynchronous job the staleness is the bound.
class ClientCore {
 public:
  struct Options {
    uint32_t generation = 0;
    int64_t start_step = 0;  // No weights older than this version are taken.
    int staleness = 0;
    std::vector<int> credit_rounds;  // For each server.
  };

  ClientCore(const Layout& layout, Options options);

  // The message for every server. The previous pull must be complete.
  proto::Exchange StartPull(int64_t version);
  int64_t version() const { return version_; }  // -1 before the first pull.
  bool pull_complete() const { return missing_ == 0; }
  // The pulled values of `chunk`, or nothing if they have not arrived.
  const Bytes& weights(int chunk) const { return chunks_[chunk].weights; }
  int64_t OldestFor(int64_t version) const {
    return std::min(version, std::max(options_.start_step, version - options_.staleness));
  }

  // Opens the step whose weights have been pulled. Returns a pull to send first, if there is one.
  std::optional<proto::Exchange> BeginPushes();
  void Offer(proto::Exchange::Push push);
  bool has_queued_pushes() const { return !queued_.empty(); }
  // Takes the pushes that have credit, early layers first. One of kRowsChunk is for every server.
  std::vector<proto::Exchange> TakeSendable();

  // Takes weights or credit. Returns false for a message of this plan that fits no pull.
  bool Take(int server, const proto::Exchange& message, Bytes values);

  // An empty message of this plan.
  proto::Exchange NewMessage() const;

 private:
  struct Chunk {
    Bytes weights;
    bool round_finished = true;
  };

  int num_servers() const { return static_cast<int>(options_.credit_rounds.size()); }
  bool is_synchronous() const { return options_.staleness == 0; }
  bool Serves(int server, int chunk) const;
  int LowestChunkWithCredit(int server) const;

  const Layout& layout_;
  const Options options_;
  std::vector<Chunk> chunks_;
  std::multimap<int, proto::Exchange::Push> queued_;
  int64_t version_ = -1;
  int64_t oldest_pulled_ = 0;
  int missing_ = 0;
  int64_t step_ = -1;  // That pushes belong to,
  int staleness_ = 0;  // and how many updates its weights lacked.
};

}  // namespace lockstep
