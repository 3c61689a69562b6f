#include "scheduler/relay.h"

#include "base/file.h"

namespace lockstep {

Relay::Relay(Context& context, Route route) : context_(context), route_(std::move(route)) {
  route_.order.set_generation(++context.generation);
  for (const Member* taker : route_.takers) taken_[taker->rank] = -1;
  if (route_.giver != nullptr) *context.Send(route_.giver->peer).mutable_give() = route_.order;
}

void Relay::Serialize(Snapshot& snapshot) {
  snapshot(route_, parcel_, requested_, passed_on_, taken_);
  if (snapshot.is_reading() && parcel_) pieces_ = *PiecesOf(*parcel_);
}

absl::Status Relay::Announce(proto::Parcel parcel) {
  ASSIGN_OR_RETURN(pieces_, PiecesOf(parcel));
  parcel.set_purpose(route_.order.purpose());
  if (route_.order.has_call()) {
    parcel.set_call(route_.order.call());
    parcel.set_step(route_.order.step());
  }
  parcel_ = std::move(parcel);
  for (const Member* taker : route_.takers) *context_.Send(taker->peer).mutable_parcel() = *parcel_;
  return route_.on_parcel ? route_.on_parcel(*parcel_) : absl::OkStatus();
}

absl::StatusOr<bool> Relay::OnMessage(const Member& from, const proto::Control& message,
                                      const Bytes& payload) {
  const uint32_t generation = message.has_parcel()  ? message.parcel().generation()
                              : message.has_piece() ? message.piece().generation()
                                                    : message.piece_taken().generation();
  if (generation != route_.order.generation()) return true;
  if (message.has_piece_taken())
    return taken_.contains(from.rank) && ++taken_[from.rank] <= passed_on_;
  if (&from != route_.giver || message.has_parcel() == parcel_.has_value()) return false;
  if (message.has_parcel()) {
    RETURN_IF_ERROR(Announce(message.parcel()));
    return true;
  }
  const proto::Piece& piece = message.piece();
  if (piece.number() != passed_on_ || passed_on_ == requested_ ||
      std::ssize(payload) != pieces_[passed_on_].bytes.size())
    return false;
  PassOn(payload);
  return true;
}

void Relay::PassOn(const Bytes& bytes) {
  for (const Member* taker : route_.takers) {
    proto::Piece& piece = *context_.Send(taker->peer, bytes).mutable_piece();
    piece.set_generation(route_.order.generation());
    piece.set_number(passed_on_);
  }
  const ParcelPiece& piece = pieces_[passed_on_++];
  if (route_.on_piece) route_.on_piece(parcel_->tensors(piece.tensor), piece.bytes.begin, bytes);
}

bool Relay::OnGone(const Member& worker) {
  taken_.erase(worker.rank);
  return &worker != route_.giver &&
         (std::erase(route_.takers, &worker) == 0 || !route_.takers.empty());
}

absl::StatusOr<bool> Relay::Advance() {
  constexpr int kPiecesInFlight = 8;
  if (route_.giver == nullptr && !parcel_) {
    proto::Parcel parcel = route_.order;
    for (const auto& [name, stored] : route_.stored->tensors) {
      proto::Parcel::Tensor& tensor = *parcel.add_tensors();
      tensor.set_name(name);
      tensor.set_dtype(stored.dtype());
      tensor.mutable_shape()->Assign(stored.shape.begin(), stored.shape.end());
    }
    RETURN_IF_ERROR(Announce(std::move(parcel)));
  }
  // A piece could overtake the parcel's description.
  if (!parcel_ || OldestPiece() < 0) return false;
  for (; requested_ < std::ssize(pieces_); ++requested_) {
    if (requested_ - OldestPiece() >= kPiecesInFlight ||
        (route_.on_piece && !context_.disk_has_room()))
      break;
    if (const auto& [tensor, bytes] = pieces_[requested_]; route_.giver == nullptr) {
      const auto copy_piece = [name = parcel_->tensors(tensor).name(),
                               part = bytes](const StoredTensors& tensors) {
        const Bytes& whole = tensors.at(name).bytes;
        std::string copy(whole.Part(part.begin, part.size()).view());
        ReleasePages(whole);
        return Bytes::Own(std::move(copy));
      };
      context_.ToDisk(
          SchedulerEffects::Read{route_.order.generation(), requested_, route_.stored, copy_piece});
      continue;
    }
    proto::Piece& request = *context_.Send(route_.giver->peer).mutable_fetch_piece();
    request.set_generation(route_.order.generation());
    request.set_number(requested_);
  }
  if (OldestPiece() < std::ssize(pieces_)) return false;
  for (const Member* taker : route_.takers)
    context_.Send(taker->peer).set_parcel_done(route_.order.generation());
  return true;
}

int Relay::OldestPiece() const {
  int oldest = passed_on_;
  for (const auto& [rank, count] : taken_) oldest = std::min(oldest, count);
  return oldest;
}

}  // namespace lockstep
