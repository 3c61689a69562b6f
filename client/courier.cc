#include "client/courier.h"

namespace lockstep {

absl::Status Courier::Offer(const proto::Parcel& parcel, std::vector<Bytes> tensors) {
  ASSIGN_OR_RETURN(std::vector<ParcelPiece> pieces, PiecesOf(parcel));
  offer_ = {parcel.generation(), std::move(pieces), std::move(tensors)};
  proto::Control message;
  *message.mutable_parcel() = parcel;
  connections_.Tell(std::move(message));
  return absl::OkStatus();
}

void Courier::OnFetch(const proto::Piece& request) {
  if (request.generation() != offer_.generation ||
      !Range{0, std::ssize(offer_.pieces)}.Contains(request.number()))
    return;
  const auto& [tensor, bytes] = offer_.pieces[request.number()];
  proto::Control message;
  *message.mutable_piece() = request;
  // A copy, since the script goes on, and changes the tensor, if the parcel is given up.
  connections_.Tell(
      std::move(message),
      Bytes::Own(std::string(offer_.tensors[tensor].view().substr(bytes.begin, bytes.size()))));
}

absl::Status Courier::OnParcel(const proto::Parcel& parcel) {
  ASSIGN_OR_RETURN(pieces_, PiecesOf(parcel));
  parcel_ = parcel;
  pieces_taken_ = 0;
  tensors_.assign(parcel.tensors_size(), {});
  for (int i = 0; i < parcel.tensors_size(); ++i)
    tensors_[i].reserve(StoredTensorOf(parcel.tensors(i))->size_bytes());
  Acknowledge(-1);
  return absl::OkStatus();
}

absl::Status Courier::OnPiece(const proto::Piece& piece) {
  if (piece.generation() != parcel_.generation() || piece.number() != pieces_taken_ ||
      pieces_taken_ == std::ssize(pieces_) ||
      std::ssize(piece.data()) != pieces_[pieces_taken_].bytes.size())
    return Failure("the scheduler has sent a piece that fits no parcel");
  std::vector<char>& tensor = tensors_[pieces_[pieces_taken_++].tensor];
  tensor.insert(tensor.end(), piece.data().begin(), piece.data().end());
  Acknowledge(piece.number());
  return absl::OkStatus();
}

void Courier::Acknowledge(int piece) {
  proto::Control message;
  message.mutable_piece_taken()->set_generation(parcel_.generation());
  message.mutable_piece_taken()->set_number(piece);
  connections_.Tell(std::move(message));
}

absl::Status Courier::OnDone(uint32_t generation) const {
  return generation == parcel_.generation() && pieces_taken_ == std::ssize(pieces_)
             ? absl::OkStatus()
             : Failure("the scheduler has ended a parcel that is not whole");
}

std::vector<Bytes> Courier::TakeTensors() {
  std::vector<Bytes> tensors;
  for (std::vector<char>& tensor : std::exchange(tensors_, {}))
    tensors.push_back(Bytes::Own(std::move(tensor)));
  return tensors;
}

}  // namespace lockstep
