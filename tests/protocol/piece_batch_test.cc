#include "protocol/piece_batch.h"

#include "tests/support/status.h"

namespace lockstep {
namespace {

constexpr size_t kLarge = 1 << 20;

TEST(PieceBatch, TakesALargePieceOnlyIfItsValuesStayInSharedMemory) {
  const Bytes values = Bytes::Own(std::string(8, 'x'));
  EXPECT_TRUE(PieceBatch::Suits(8, /*is_shared=*/false, values));
  EXPECT_TRUE(PieceBatch::Suits(kLarge, /*is_shared=*/true, {}));
  EXPECT_FALSE(PieceBatch::Suits(kLarge, /*is_shared=*/true, values));  // Compressed.
  EXPECT_FALSE(PieceBatch::Suits(kLarge, /*is_shared=*/false, {}));     // Its answer has values.
  EXPECT_FALSE(PieceBatch::Suits(0, /*is_shared=*/true, {}));           // A table.
}

TEST(PieceBatch, IsFullWithEightMegabytesOfWorkEachTime) {
  PieceBatch batch;
  for (int time = 0; time < 2; ++time) {
    while (!batch.is_full()) batch.Add({}, kLarge, {});
    proto::KeyMessage message;
    EXPECT_TRUE(batch.MoveInto(message).empty());
    EXPECT_EQ(message.batch().pieces_size(), 8);
  }
}

}  // namespace
}  // namespace lockstep
