#include "tests/support/cluster.h"

#include <numeric>
#include <ranges>

#include "tests/support/status.h"

namespace lockstep {
namespace {

using ::testing::HasSubstr;

constexpr std::string_view kFlags =
    "--slices=6 --global_batch_size=16 --num_epochs=2 --lr=0.1 --mom=0.9 --threads=1 ";

std::string ModelOf(const SimulatedCluster::Options& options) {
  SimulatedCluster cluster(options);
  cluster.Run();
  EXPECT_THAT(cluster.log, HasSubstr("Finished: done")) << "seed " << options.seed;
  EXPECT_EQ(cluster.scheduler().dropped_messages() + cluster.dropped_by_servers(), 0);
  EXPECT_LE(cluster.most_rounds_held, options.credit_rounds);
  EXPECT_EQ(std::ssize(cluster.uses),
            2 * std::accumulate(options.shards.begin(), options.shards.end(), int64_t{0}));
  EXPECT_TRUE(
      std::ranges::all_of(std::views::values(cluster.uses), [](int uses) { return uses == 1; }));
  return cluster.model;
}

TEST(Cluster, AnyTopologyAndAnyTimingGiveTheSameBits) {
  for (const char* more : {"", "--clip_norm=0.5"}) {
    const std::string flags = absl::StrCat(kFlags, more);
    const std::string alone = ModelOf({flags, 1, 1, {51}});
    ASSERT_EQ(alone.size(), 4 * SimulatedCluster::kWeights);
    for (int seed = 0; seed < 60; ++seed) {
      ASSERT_TRUE(
          alone ==
          ModelOf(
              {flags, 1 + seed % 8, 1 + seed % 7, {51}, static_cast<uint64_t>(seed), 1 + seed % 3}))
          << "seed " << seed;
    }
  }
}

TEST(Cluster, UnevenShardsEndWithAnyTiming) {
  const std::string first = ModelOf({std::string(kFlags), 4, 1, {100, 2, 0, 37}});
  for (uint64_t seed = 1; seed < 20; ++seed)
    ASSERT_TRUE(first == ModelOf({std::string(kFlags), 4, 3, {100, 2, 0, 37}, seed, 1}));
}

class Deadlines : public ::testing::Test {
 protected:
  void RunUntilTraining() {
    while (cluster_.uses.empty()) ASSERT_TRUE(cluster_.Step());
  }
  std::string Reason() {
    return cluster_.scheduler().outcome() ? cluster_.scheduler().outcome()->reason() : "none";
  }

  SimulatedCluster cluster_{
      {absl::StrCat(kFlags, "--node_timeout=10 --step_timeout=100"), 3, 2, {1000}}};
};

TEST_F(Deadlines, ANodeThatNeverRegistersIsNamed) {
  cluster_.frozen = {"worker 2", "server 0"};
  cluster_.Run();
  cluster_.Pass(absl::Seconds(39));
  EXPECT_EQ(Reason(), "none");
  cluster_.Pass(absl::Seconds(2));
  EXPECT_THAT(Reason(), HasSubstr("worker 2 and server 0 did not register within 40 s"));
}

TEST_F(Deadlines, ASilentNodeIsNamedAndAllAreTold) {
  RunUntilTraining();
  cluster_.Pass(absl::Seconds(9), {"server 1"});
  EXPECT_EQ(Reason(), "none");
  cluster_.Pass(absl::Seconds(2), {"server 1"});
  EXPECT_THAT(Reason(), HasSubstr("server 1 was lost: silent for 10 s"));
  EXPECT_THAT(cluster_.log, HasSubstr("(to worker 2: server 1 was lost"));
}

TEST_F(Deadlines, ALongStepIsNotSilenceButHasALimit) {
  RunUntilTraining();
  cluster_.frozen = {"worker 1"};
  cluster_.Run();
  cluster_.Pass(absl::Seconds(99));
  EXPECT_EQ(Reason(), "none");
  cluster_.Pass(absl::Seconds(2));
  EXPECT_THAT(Reason(), HasSubstr("it waits for worker 1 (computing"));
}

TEST_F(Deadlines, AnotherProtocolVersionIsRefusedWithBothNamed) {
  proto::Control message;
  message.set_protocol_version(kProtocolVersion + 41);
  cluster_.SendToScheduler("newer", message);
  EXPECT_THAT(cluster_.log,
              HasSubstr(absl::StrCat(
                  "(to newer: the scheduler refused a node: it speaks protocol version ",
                  kProtocolVersion + 41, " and the scheduler speaks version ", kProtocolVersion)));
  cluster_.Run();
  EXPECT_EQ(Reason(), "done");
}

TEST_F(Deadlines, MessagesOutOfTurnAreCountedAndChangeNothing) {
  RunUntilTraining();
  proto::Control message;
  message.mutable_failure()->set_reason("stop");
  cluster_.SendToScheduler("unregistered", message);
  message.set_epoch_done(0);
  cluster_.SendToScheduler("worker 0", message);
  message.set_chunk_fetched(-1);
  cluster_.SendToScheduler("server 0", message);
  message.mutable_node_exited();
  cluster_.SendToScheduler("worker 0", message);
  cluster_.Run();
  EXPECT_EQ(Reason(), "done");
  EXPECT_EQ(cluster_.scheduler().dropped_messages(), 4);
}

TEST(Straggler, OnlyAWorkerThatIsLateAgainAndAgainIsNamed) {
  const auto finding_for = [](const std::function<std::pair<int, double>(int)>& late) {
    StragglerWatch watch;
    std::vector<int> named;
    for (int step = 0; step < 200; ++step) {
      proto::StepReport report;
      report.set_last_worker(late(step).first);
      report.set_lag_seconds(late(step).second);
      report.set_seconds(0.1 + late(step).second);
      if (const auto finding = watch.Add(report)) named.push_back(finding->worker);
    }
    return named;
  };
  EXPECT_THAT(finding_for([](int) { return std::pair(2, 0.1); }), ::testing::ElementsAre(2));
  EXPECT_THAT(finding_for([](int) { return std::pair(2, 0.01); }), ::testing::IsEmpty());
  EXPECT_THAT(finding_for([](int step) { return std::pair(step % 2, 0.1); }), ::testing::IsEmpty());
  EXPECT_THAT(finding_for([](int step) { return std::pair(2, step == 50 ? 20.0 : 0.0); }),
              ::testing::IsEmpty());
}

}  // namespace
}  // namespace lockstep
