#include "protocol/layout.h"

#include "protocol/half_pull.h"
#include "protocol/tree.h"
#include "tests/support/fixtures.h"
#include "tests/support/status.h"

namespace lockstep {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;

TEST(Layout, ChunksCoverEveryValueOnceAndSpreadEvenly) {
  TensorSpecs tensors = PlainTensors(25'000'001);
  for (int i = 0; i < 50; ++i) {
    *tensors.Add() = PlainTensors(1 + 37 * i)[1];
    tensors.rbegin()->set_name(absl::StrCat("small", i));
  }
  const Layout layout = Must(Layout::Make(tensors));
  std::vector<int64_t> covered(tensors.size());
  std::vector<int64_t> bytes(7);
  for (int chunk = 0; chunk < layout.num_chunks(); ++chunk) {
    bytes[Layout::ServerOf(chunk, 7)] += layout.ChunkBytes(chunk);
    for (const Layout::Part& part : layout.PartsOf(chunk)) {
      EXPECT_EQ(part.in_tensor, covered[part.tensor]);
      covered[part.tensor] += part.size;
    }
  }
  for (int i = 0; i < tensors.size(); ++i) EXPECT_EQ(covered[i], NumValues(tensors[i].shape()));
  EXPECT_LE(std::ranges::max(bytes) - std::ranges::min(bytes), layout.ChunkBytes(0));
  EXPECT_LE(layout.chunk_values(), Layout::kMaxChunkValues);
}

TEST(Layout, AThousandSlicesGiveEachOfAThousandServersItsShare) {
  const Layout layout = Must(Layout::Make(PlainTensors(25'557'032), /*slices=*/1000));
  for (int server = 0; server < 1000; ++server)
    EXPECT_EQ(layout.ChunksOf(server, 1000).size(), 2 - (server >= layout.num_chunks() - 1000));
  EXPECT_GT(layout.num_chunks(), 1990);
  EXPECT_EQ(Must(Layout::Make(layout.tensors(), /*slices=*/8)).num_chunks(), 98);
}

TEST(HalfPull, RoundsOnlyMatricesAndRefusesAnotherSize) {
  TensorSpecs tensors = PlainTensors(9001);
  proto::TensorSpec& matrix = *tensors.Add() = PlainTensors(101)[1];
  matrix.set_name("matrix");
  matrix.add_shape(103);
  const Layout layout = Must(Layout::Make(tensors));
  size_t bytes = 0;
  for (int chunk = 0; chunk < layout.num_chunks(); ++chunk) {
    std::vector<float> values(layout.ChunkRange(chunk).size());
    std::vector<float> expected = values;
    for (const Layout::Part& part : layout.PartsOf(chunk)) {
      std::fill_n(&values[part.in_chunk], part.size, 1.001F);
      std::fill_n(&expected[part.in_chunk], part.size, part.tensor == 2 ? 1 : 1.001F);
    }
    const Bytes payload = HalfPullOf(layout, chunk, values);
    bytes += payload.size();
    const Bytes found = ChunkOfHalfPull(layout, chunk, payload);
    EXPECT_TRUE(std::ranges::equal(found.floats(), expected));
    EXPECT_TRUE(ChunkOfHalfPull(layout, chunk, payload.Part(0, payload.size() - 1)).empty());
    EXPECT_TRUE(
        ChunkOfHalfPull(layout, chunk, Bytes::Own(std::string(payload.size() + 2, 0))).empty());
  }
  EXPECT_EQ(bytes, 4 * (1 + 9001) + 2 * 101 * 103);
}

TEST(Tree, AWorkerPushesWholeAlignedNodes) {
  using enum SliceOwner;
  EXPECT_THAT(NodesToPush({{kOther, kMine, kMine, kMine, kMine, kOther}}),
              ElementsAre(TreeNode{1, 0}, TreeNode{2, 1}, TreeNode{4, 0}));
  EXPECT_THAT(NodesToPush({{kMine, kEmpty, kMine}}), ElementsAre(TreeNode{0, 2}));
  EXPECT_THAT(NodesToPush({{kEmpty, kOther}}), IsEmpty());
  EXPECT_THAT(AddsAfterEach({{0, 1, 2, 3, 4, 5}}), ElementsAre(0, 1, 0, 2, 0, 2));
}

}  // namespace
}  // namespace lockstep
