#pragma once

#include <deque>
#include <functional>
#include <map>

#include "absl/functional/function_ref.h"
#include "client/connections.h"
#include "protocol/compression.h"
#include "protocol/layout.h"
#include "protocol/tree.h"

namespace lockstep {

// Pulls a model's weights and pushes its gradients. Its owner calls Pump now and then.
//
// One pull is under way at a time. In a synchronous job the pull of version t + 1 starts before the
// pushes of step t, and each chunk that arrives is the receipt for that chunk's pushes.
//
// Flow control: all workers push chunks in the same order, the last chunk first. A worker has
// credit for a server's first few rounds in that order that are not finished. The oldest round
// therefore always has room for every slice, and a server holds a bounded number of rounds. In an
// asynchronous job the staleness is the bound.
class TensorClient {
 public:
  // The references must outlive it. `tables` has those that the servers hold. `layout` may change
  // between steps, and its gradients wait in `buffers`, one slice after the other.
  TensorClient(Connections& connections, const Layout& layout, const Layout& tables,
               const proto::Job& job, Segment buffers);
  static size_t BufferBytes(const Layout& layout, int slices);
  bool HasRoomFor(int slices) const {
    return BufferBytes(layout_, slices) <= buffers_.bytes().size();
  }

  absl::Status Connect(const proto::Setup& setup);
  // Drops all that is under way. What follows belongs to `generation`, and takes no weights older
  // than the version `oldest`.
  void Reset(uint32_t generation, int64_t oldest);

  // Opens the step that reads `version`, and starts to pull that unless it is under way.
  absl::Status Pull(int64_t version);
  // Opens a step that reads no weights. Its chunks come back as the next version.
  void OpenStep(int64_t step);
  // Gives up the step's pushes and its pull.
  void DropStep() {
    queued_.clear();
    pulled_version_ = -1;
  }
  void DropResiduals() { residuals_.clear(); }
  // Those that have come, which last as long as their copies and the server's version do.
  std::vector<Bytes> Chunks() const;
  // Valid until BeginPushes, or until the next step is opened.
  absl::StatusOr<std::span<const float>> AwaitChunk(int chunk);
  absl::Status AwaitPull();
  bool is_pulling() const { return missing_chunks_ > 0; }
  // Fills `rows` with those of `ids`, which lie within the table.
  absl::Status PullRows(int table, std::span<const int64_t> ids, int64_t version,
                        std::span<float> rows);
  absl::StatusOr<Bytes> PullFrozen(int block);

  // Call it when all of the step's weights have been read. Only then may buffers be written, since
  // servers may have been reading the last step's gradients there. A second call does nothing.
  void BeginPushes();
  bool is_pushing() const { return is_pushing_; }
  // Laid out like the weights. A tree node is pushed from the buffer of its first slice.
  std::span<float> Buffer(int slice) const;
  // Queues the push of one chunk of `node`. `details` has what only some pushes say.
  void Push(int chunk, TreeNode node, proto::Exchange::Push details = {});
  // Part of the next push of kRowsChunk. Each slice makes one, even if it has no rows.
  void PushRows(int table, std::span<const int64_t> ids, std::span<const float> gradients);

  // Takes a server's messages of a script's call. False for one that makes no sense.
  std::function<bool(const proto::Exchange::Call& call, int server, const Bytes& payload)>
      take_call;
  proto::Exchange NewMessage() const;

  // Takes in what has arrived and sends what has credit.
  void Pump();
  void Flush() {
    if (!queued_.empty()) Pump();
  }
  // Waits as Connections::Wait does, and then pumps.
  absl::Status Wait();

 private:
  struct Server {
    int rank = 0;
    std::deque<Bytes> row_answers;
  };
  struct Chunk {
    Bytes weights;  // Empty until they have arrived.
    bool is_round_finished = true;
  };

  int num_servers() const { return static_cast<int>(servers_.size()); }
  int64_t OldestFor(int64_t version) const {
    return std::min(version, std::max(oldest_, version - staleness_));
  }
  void StartPull(int64_t version);
  absl::Status AwaitServer(int server, absl::FunctionRef<bool()> done);
  // False for a message of this generation that fits no pull.
  bool Take(int server, const proto::Exchange& message, Bytes values);
  int LowestChunkWithCredit(int server) const;
  void Send(proto::Exchange::Push push);

  Connections& connections_;
  const Layout& layout_;
  const Layout& tables_;
  const int staleness_;
  const bool pulls_halves_;  // Unless through shared memory.
  const Compressor compressor_;
  const Segment buffers_;
  std::map<std::pair<int, int>, std::vector<float>> residuals_;  // By first slice and chunk.
  std::vector<Server> servers_;
  int num_workers_ = 1;

  uint32_t generation_ = 0;
  int64_t oldest_ = 0;
  int64_t step_ = -1;
  bool is_pushing_ = false;
  int64_t pulled_version_ = -1;
  int64_t oldest_pulled_ = 0;  // In an asynchronous job, chunks may be older than was asked for.
  std::vector<Chunk> chunks_;
  int missing_chunks_ = 0;
  std::multimap<int, proto::Exchange::Push> queued_;  // By chunk.
};

}  // namespace lockstep
