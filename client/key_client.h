#pragma once

#include <map>
#include <memory>
#include <span>

#include "client/key_queue.h"
#include "protocol/compression.h"
#include "protocol/key_layout.h"

namespace lockstep {

// The kvstore as a user's program sees it; docs/api.md has the meaning of each call. It belongs to
// one thread at a time, and moves on only during calls, apart from ZeroMQ's sending and receiving.
class KeyClient {
 public:
  using Handle = KeyQueue::Handle;

  struct Key {
    KeyLayout layout;
    int number = 0;
    std::string what;         // For messages.
    std::span<float> buffer;  // In the arena, with padding.
    Handle last_push = 0;
    std::vector<std::vector<float>> residuals;  // By piece.
    std::vector<Bytes> pieces;                  // What the last pull in place has left.
  };

  // What to do with a key's array. An empty `out` with `pulls` leaves the values in Key::pieces.
  struct Transfer {
    std::string_view name;
    std::span<const float> push;
    bool pulls = false;
    std::span<float> out;
  };

  // The optimizer's state of a piece, as an answer gives it.
  struct State {
    int64_t updates = 0;
    int moments = 0;
  };

  // `type` is a value of --kv_store, or empty for the job's.
  static absl::StatusOr<std::unique_ptr<KeyClient>> Join(std::unique_ptr<Connections> connections,
                                                         const std::string& type);

  int rank() const { return connections_->welcome().rank(); }
  const proto::Setup& setup() const { return setup_; }
  const std::map<std::string, Key>& keys() const { return keys_; }
  KeyQueue& queue() { return queue_; }

  absl::Status Init(const std::string& name, const Shape& shape, std::span<const float> values);
  absl::Status InitRows(const std::string& name, int64_t rows, int64_t width, float deviation,
                        uint64_t seed);
  // What Init and PushRows would say to these arguments. Neither changes anything.
  absl::Status CheckInit(const std::string& name, const Shape& shape) const;
  absl::Status CheckRows(const std::string& name, std::span<const int64_t> ids, size_t values) {
    return FindRows(name, ids, values).status();
  }
  absl::Status SetOptimizer(const proto::Optimizer& optimizer);
  absl::Status SetRate(double rate);
  absl::Status SetCompression(const std::string& type, double threshold);

  // A push has read its values when these return. `out` is written until the handle is done.
  // Start checks the whole list first. If it fails after that, `handle` is for what it has begun.
  // If an `out` overlaps another transfer's array, it waits for each transfer in turn.
  absl::Status Start(std::span<const Transfer> transfers, int priority, Handle& handle);
  absl::StatusOr<Handle> Start(const Transfer& transfer) {
    Handle handle = 0;
    RETURN_IF_ERROR(Start({&transfer, 1}, /*priority=*/0, handle));
    return handle;
  }
  absl::StatusOr<Handle> PushRows(const std::string& name, std::span<const int64_t> ids,
                                  std::span<const float> gradients, int priority);
  absl::StatusOr<Handle> PullRows(const std::string& name, std::span<const int64_t> ids,
                                  std::span<float> out, int priority);
  // Waits until the key's buffer is free. What is written there is pushed without a copy.
  absl::StatusOr<std::span<float>> Buffer(const std::string& name);

  // Returns the lowest rank that has not left.
  absl::StatusOr<int> Barrier();
  absl::Status Leave();

  // For saving and loading. They wait, and work on one piece, or some rows, of one array.
  absl::StatusOr<Bytes> ReadPiece(const Key& key, int piece, std::span<const int64_t> rows,
                                  int array, State& state);
  absl::Status WritePiece(const Key& key, int piece, std::span<const int64_t> rows, int array,
                          int64_t updates, const Bytes& values);

 private:
  KeyClient(std::unique_ptr<Connections> connections, proto::Setup setup, Segment arena);

  absl::StatusOr<KeyLayout> LayoutOfNew(const proto::TensorSpec& spec) const;
  absl::StatusOr<Key*> Declare(const proto::TensorSpec& spec, uint64_t seed);
  absl::StatusOr<Key*> Find(std::string_view name, bool is_table);
  absl::StatusOr<Key*> FindRows(const std::string& name, std::span<const int64_t> ids,
                                size_t values);
  absl::Status CheckPushable() const;
  absl::StatusOr<Handle> StartOne(Key& key, const Transfer& transfer, int priority, Handle list);
  absl::Status Run(const Key& key, KeyQueue::Part part);
  KeyQueue::Part PartOf(const Key& key, int piece, KeyQueue::Request::Action action) const;
  void AttachValues(Key& key, int piece, bool may_compress, KeyQueue::Part& part) const;

  const std::unique_ptr<Connections> connections_;
  const proto::Setup setup_;
  const Segment arena_;  // Where pushes wait. Servers that share their memory have mapped it.
  KeyQueue queue_;
  std::map<std::string, Key> keys_;
  absl::flat_hash_map<std::string_view, Key*> keys_by_name_;  // The same, and quicker to search.
  int declarations_ = 0;
  std::span<float> free_arena_;
  std::shared_ptr<const proto::Optimizer> optimizer_;
  Compressor compressor_;
};

}  // namespace lockstep
