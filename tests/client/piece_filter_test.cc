#include "client/connections.h"
#include "tests/support/status.h"

namespace lockstep {
namespace {

TEST(PieceFilter, APieceOfAParcelThatWasGivenUpIsNoInstruction) {
  proto::Control parcel;
  parcel.mutable_parcel()->set_generation(7);
  proto::Control piece;
  piece.mutable_piece()->set_generation(7);
  proto::Control halt;
  halt.set_halt(8);
  std::array<proto::Control, 4> later;
  later[0].mutable_setup();
  later[1].mutable_team();
  later[2].mutable_proceed();
  later[3].mutable_parcel()->set_generation(9);
  for (const proto::Control& next : later) {
    PieceFilter filter;
    for (const proto::Control& message : {parcel, piece, halt, piece, next})
      EXPECT_TRUE(filter.Admits(message));
    EXPECT_FALSE(filter.Admits(piece));
  }
}

}  // namespace
}  // namespace lockstep
