#include "kvstore/layout.h"

#include "kvstore/client_core.h"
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

TEST(Tree, AWorkerPushesWholeAlignedNodes) {
  using enum SliceOwner;
  EXPECT_THAT(NodesToPush({{kOther, kMine, kMine, kMine, kMine, kOther}}),
              ElementsAre(TreeNode{1, 0}, TreeNode{2, 1}, TreeNode{4, 0}));
  EXPECT_THAT(NodesToPush({{kMine, kEmpty, kMine}}), ElementsAre(TreeNode{0, 2}));
  EXPECT_THAT(NodesToPush({{kEmpty, kOther}}), IsEmpty());
  EXPECT_THAT(AddsAfterEach({{0, 1, 2, 3, 4, 5}}), ElementsAre(0, 1, 0, 2, 0, 2));
}

TEST(ClientCore, GivesCreditToTheOldestRoundsAndSendsEarlyLayersFirst) {
  const Layout layout = Must(Layout::Make(PlainTensors(40'000)));
  ASSERT_EQ(layout.num_chunks(), 5);
  ClientCore client(layout, {2});
  const auto sendable = [&] {
    std::vector<int> chunks;
    for (const ClientCore::Push& push : client.TakeSendable()) chunks.push_back(push.chunk);
    return chunks;
  };
  const auto values = [&](int chunk) {
    return Bytes::Own(std::string(layout.ChunkBytes(chunk), 0));
  };
  client.StartPull(8);
  for (int chunk = 4; chunk >= 0; --chunk) client.Offer(chunk, {});
  EXPECT_THAT(sendable(), ElementsAre(3, 4));
  EXPECT_THAT(sendable(), IsEmpty());
  EXPECT_TRUE(client.OnWeights(0, 3, 8, values(3)));
  EXPECT_THAT(sendable(), ElementsAre(2));
  EXPECT_TRUE(client.OnCredit(0, 4, 7));
  EXPECT_THAT(sendable(), ElementsAre(1));

  EXPECT_FALSE(client.OnWeights(0, 3, 8, values(3)));
  EXPECT_FALSE(client.OnWeights(0, 2, 7, values(2)));
  EXPECT_FALSE(client.OnWeights(0, 2, 8, values(2).Part(4)));
  EXPECT_FALSE(client.OnWeights(0, 5, 8, values(2)));
}

}  // namespace
}  // namespace lockstep
