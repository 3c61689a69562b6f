#pragma once

#include <vector>

#include "client/connections.h"
#include "protocol/script.h"

namespace lockstep {

// Gives parcels to the scheduler and takes them from it, piece by piece.
class Courier {
 public:
  // `connections` must outlive it.
  explicit Courier(Connections& connections) : connections_(connections) {}

  // `tensors` have the bytes of those that `parcel` describes.
  absl::Status Offer(const proto::Parcel& parcel, std::vector<Bytes> tensors);
  void OnFetch(const proto::Piece& request);
  void WithdrawOffer() { offer_ = {}; }

  // A new parcel takes the place of one that is not done.
  absl::Status OnParcel(const proto::Parcel& parcel);
  absl::Status OnPiece(const proto::Piece& piece);
  // Fails unless the parcel of `generation` is whole.
  absl::Status OnDone(uint32_t generation) const;
  const proto::Parcel& parcel() const { return parcel_; }
  std::vector<Bytes> TakeTensors();

 private:
  struct Offered {
    uint32_t generation = 0;
    std::vector<ParcelPiece> pieces;
    std::vector<Bytes> tensors;
  };

  void Acknowledge(int piece);

  Connections& connections_;
  Offered offer_;
  proto::Parcel parcel_;
  std::vector<ParcelPiece> pieces_;
  std::vector<std::vector<char>> tensors_;
  int pieces_taken_ = 0;
};

}  // namespace lockstep
