#pragma once

#include <string>

#include "absl/functional/function_ref.h"
#include "base/bytes.h"
#include "base/shape.h"
#include "proto/keys.pb.h"

namespace lockstep {

// Requests or answers for small pieces on their way to one peer. They share a message, which costs
// far more than their values do.
class PieceBatch {
 public:
  using Piece = proto::KeyMessage::Piece;

  // Whether a dense piece of this size belongs in one. Larger ones go alone, so that one end works
  // on a piece while the other prepares the next.
  static bool Suits(size_t value_bytes) { return value_bytes > 0 && value_bytes <= kMostBytes; }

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
  bool is_full() const { return batch_.pieces_size() == kMostPieces; }

  void Add(const Piece& piece, const Bytes& payload) {
    *batch_.add_pieces() = piece;
    batch_.add_payload_bytes(payload.size());
    payload_ += payload.view();
    payload_.resize(Aligned(payload_.size()));
  }

  // Returns the message's payload, and is empty afterwards.
  Bytes MoveInto(proto::KeyMessage& message) {
    *message.mutable_batch() = std::exchange(batch_, {});
    return payload_.empty() ? Bytes() : Bytes::Own(std::exchange(payload_, {}));
  }

 private:
  // Together they stay within a frame.
  static constexpr size_t kMostBytes = 4096;
  static constexpr int kMostPieces = 256;

  static size_t Aligned(size_t bytes) {
    return RoundUp(static_cast<int64_t>(bytes), sizeof(float));
  }

  proto::KeyMessage::Batch batch_;
  std::string payload_;
};

}  // namespace lockstep
