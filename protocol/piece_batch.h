#pragma once

#include <string>

#include "absl/functional/function_ref.h"
#include "base/bytes.h"
#include "base/shape.h"
#include "proto/keys.pb.h"

namespace lockstep {

// Requests or answers on their way to one peer, for pieces that are small or lie in shared memory.
// They share a message, which costs far more than their part of it.
class PieceBatch {
 public:
  using Piece = proto::KeyMessage::Piece;

  // `value_bytes` is the size of a dense piece, and 0 for a table.
  static bool IsSmall(size_t value_bytes) { return value_bytes > 0 && value_bytes <= kMostBytes; }
  // Others go alone, so that one end works on a piece while the other sends the next.
  static bool Suits(size_t value_bytes, bool is_shared, const Bytes& payload) {
    return IsSmall(value_bytes) || (value_bytes > 0 && is_shared && payload.empty());
  }

  // Stops, and returns false, where `take` does or the payload is too short.
  static bool ForEach(const proto::KeyMessage::Batch& batch, const Bytes& payload,
                      absl::FunctionRef<bool(const Piece&, const Bytes&)> take) {
    if (batch.pieces_size() != batch.payload_bytes_size()) return false;
    size_t offset = 0;
    for (int i = 0; i < batch.pieces_size(); ++i) {
      const size_t size = batch.payload_bytes(i);
      if (offset + size > payload.size() ||
          !take(batch.pieces(i), size == 0 ? Bytes() : payload.Part(offset, size)))
        return false;
      offset += Aligned(size);
    }
    return true;
  }

  bool empty() const { return batch_.pieces().empty(); }
  bool is_full() const {
    return batch_.pieces_size() == kMostPieces || value_bytes_ >= kMostValueBytes;
  }

  void Add(const Piece& piece, size_t value_bytes, const Bytes& payload) {
    value_bytes_ += value_bytes;
    *batch_.add_pieces() = piece;
    batch_.add_payload_bytes(payload.size());
    payload_ += payload.view();
    payload_.resize(Aligned(payload_.size()));
  }

  // Returns the message's payload, and is empty afterwards.
  Bytes MoveInto(proto::KeyMessage& message) {
    value_bytes_ = 0;
    *message.mutable_batch() = std::exchange(batch_, {});
    return payload_.empty() ? Bytes() : Bytes::Own(std::exchange(payload_, {}));
  }

 private:
  // Together they stay within a frame.
  static constexpr size_t kMostBytes = 4096;
  static constexpr int kMostPieces = 256;
  // A server answers only when it has worked through a message.
  static constexpr size_t kMostValueBytes = 8 << 20;

  static size_t Aligned(size_t bytes) {
    return RoundUp(static_cast<int64_t>(bytes), sizeof(float));
  }

  proto::KeyMessage::Batch batch_;
  std::string payload_;
  size_t value_bytes_ = 0;
};

}  // namespace lockstep
