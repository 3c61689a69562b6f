#pragma once

#include <functional>

#include "protocol/script.h"
#include "scheduler/context.h"

namespace lockstep {

// Moves one parcel from a worker or from a checkpoint to other workers or to the disk. Only a few
// pieces are in flight, so its size costs the scheduler no memory. It can be given up at any time,
// since no taker uses the parcel until it hears that all have it.
class Relay {
 public:
  struct Route {
    void Serialize(Snapshot& snapshot) { snapshot(order, giver, stored, takers); }

    proto::Parcel order;  // The purpose, and whatever else the giver and the takers must know.
    const Member* giver = nullptr;
    std::shared_ptr<const Checkpoint> stored;  // In place of a giver.
    std::vector<const Member*> takers;
    // In place of takers. The parcel comes first. Not in snapshots.
    std::function<absl::Status(const proto::Parcel& parcel)> on_parcel;
    std::function<void(const proto::Parcel::Tensor& tensor, int64_t offset, Bytes bytes)> on_piece;
  };

  // `context` must outlive it.
  Relay(Context& context, Route route);

  const Route& route() const { return route_; }
  // Messages of an earlier parcel are ignored. False for one that makes no sense.
  absl::StatusOr<bool> OnMessage(const Member& from, const proto::Control& message,
                                 const Bytes& payload);
  void OnRead(const BytesRead& read) {
    if (read.generation == route_.order.generation()) PassOn(read.bytes);
  }
  // Returns false if the parcel can no longer be delivered.
  bool OnGone(const Member& worker);
  // Returns whether the takers have the last piece, or the disk has been handed it.
  absl::StatusOr<bool> Advance();

  void Serialize(Snapshot& snapshot);

 private:
  absl::Status Announce(proto::Parcel parcel);
  void PassOn(const Bytes& bytes);
  int OldestPiece() const;  // That is not delivered.

  Context& context_;
  Route route_;
  std::optional<proto::Parcel> parcel_;
  std::vector<ParcelPiece> pieces_;
  int requested_ = 0;
  int passed_on_ = 0;
  std::map<int, int> taken_;  // By the taker's rank. -1 until it has the parcel's description.
};

}  // namespace lockstep
