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
  ClientCore client(layout, {.credit_rounds = {2}});
  const auto sendable = [&] {
    std::vector<int> chunks;
    for (const proto::Exchange& message : client.TakeSendable())
      chunks.push_back(message.push().chunk());
    return chunks;
  };
  const auto takes = [&](int chunk, int64_t version, size_t bytes_short = 0) {
    proto::Exchange message;
    message.mutable_weights()->set_chunk(chunk);
    message.mutable_weights()->set_version(version);
    return client.Take(0, message,
                       Bytes::Own(std::string(layout.ChunkBytes(chunk % 5) - bytes_short, 0)));
  };
  client.StartPull(7);
  for (int chunk = 0; chunk < 5; ++chunk) ASSERT_TRUE(takes(chunk, 7));
  EXPECT_EQ(client.BeginPushes()->pull().version(), 8);
  for (int chunk = 4; chunk >= 0; --chunk) client.Offer(PushOf(chunk, {}));
  EXPECT_THAT(sendable(), ElementsAre(3, 4));
  EXPECT_THAT(sendable(), IsEmpty());
  EXPECT_TRUE(takes(3, 8));
  EXPECT_THAT(sendable(), ElementsAre(2));
  proto::Exchange credit;
  credit.mutable_credit()->set_chunk(4);
  credit.mutable_credit()->set_step(7);
  EXPECT_TRUE(client.Take(0, credit, {}));
  EXPECT_THAT(sendable(), ElementsAre(1));

  EXPECT_FALSE(takes(3, 8));
  EXPECT_FALSE(takes(2, 7));
  EXPECT_FALSE(takes(2, 8, 4));
  EXPECT_FALSE(takes(5, 8));
}

}  // namespace
}  // namespace lockstep
