#pragma once

#include <deque>
#include <map>
#include <memory>
#include <optional>

#include "kvstore/client_core.h"
#include "kvstore/compression.h"
#include "kvstore/server_links.h"

namespace lockstep {

// The pushes and pulls of a worker that follows plans. It belongs to one thread, which calls Pump
// now and then. Its waits fail as ServerLinks::Wait does.
class Client {
 public:
  // `layout` must outlive it.
  static absl::StatusOr<std::unique_ptr<Client>> Make(const ServerLinks::Worker& worker,
                                                      const Layout& layout, const proto::Job& job,
                                                      int num_slices);

  // Leaves the servers of any earlier setup, and tells the scheduler when it has met the new ones.
  absl::Status Connect(const proto::Setup& setup);
  // Drops all that is under way. What follows belongs to `plan`.
  void Follow(const proto::Plan& plan);

  // Starts to pull `version`, unless that is under way.
  absl::Status Pull(int64_t version);
  // Valid until the next pull starts.
  absl::StatusOr<std::span<const float>> AwaitChunk(int chunk);
  absl::Status AwaitPull();
  // Fills `rows` with those of `ids`, which lie within the table.
  absl::Status PullRows(int table, std::span<const int64_t> ids, int64_t version,
                        std::span<float> rows);

  // Call it when the pull is complete and its chunks have been read. It opens that step, and frees
  // the gradient buffers.
  void BeginPushes();
  // Where to write `node`'s gradient, laid out like the weights.
  std::span<float> GradientOf(TreeNode node) const;
  void Offer(proto::Exchange::Push push);
  // Part of the next push of kRowsChunk. Each slice makes one, even if it has no rows.
  void PushRows(int table, std::span<const int64_t> ids, std::span<const float> gradients);

  // Takes in what has arrived and sends what has credit.
  void Pump();
  void Flush() {
    if (core_->has_queued_pushes()) Pump();
  }
  // Keeps the connections going for up to `timeout`.
  absl::Status Idle(absl::Duration timeout);

 private:
  Client(const ServerLinks::Worker& worker, const Layout& layout, const proto::Job& job,
         Segment gradients);

  void SendPull(proto::Exchange pull);
  void SendPush(proto::Exchange message);
  absl::Status AwaitServer(int server, absl::FunctionRef<bool()> done);

  const ServerLinks::Worker worker_;
  const Layout& layout_;
  const int staleness_;
  const Compressor compressor_;
  const Segment gradients_;
  std::map<std::pair<int, int>, std::vector<float>> residuals_;  // By first slice and chunk.
  std::unique_ptr<ServerLinks> links_;
  std::vector<int> ranks_;  // Of the servers.
  std::vector<int> credit_rounds_;
  std::optional<ClientCore> core_;
  std::vector<std::deque<Bytes>> row_answers_;  // By server.
};

}  // namespace lockstep
