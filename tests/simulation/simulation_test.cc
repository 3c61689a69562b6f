// Seeded schedules of faults. `tools/dev simulate COUNT [FIRST_SEED]` runs more of them.

#include <numeric>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "job/environment.h"
#include "tests/simulation/cluster.h"
#include "tests/support/status.h"

namespace lockstep {
namespace {

using Options = SimulatedCluster::Options;

constexpr int kEpochs = 3;

int64_t Setting(const char* name, int64_t usual) {
  int64_t value = 0;
  return absl::SimpleAtoi(Variable(name), &value) ? value : usual;
}

// What decides the weights.
Options JobOfSeed(uint64_t seed, std::mt19937_64& random) {
  const std::vector<std::string> optimizers = {"--lr=0.1 --mom=0.9", "--optimizer=adam --lr=0.01",
                                               "--lr=0.1 --clip_norm=0.5"};
  Options options = {
      .flags = absl::StrCat("--threads=1 --num_epochs=", kEpochs, " ", optimizers[random() % 3])};
  options.val_samples = random() % 2 == 0 ? 0 : 7;
  if (seed % 250 == 249) {
    options.workers = 128 << (seed / 250 % 4);
    options.shards = {options.workers * 3 / 2};
    absl::StrAppend(&options.flags, " --slices=", options.workers,
                    " --global_batch_size=", options.workers);
    return options;
  }
  options.has_table = random() % 8 == 0;
  options.shards = random() % 3 == 0 ? std::vector<int64_t>{21, 2, 0, 9} : std::vector<int64_t>{27};
  options.workers = options.shards.size() > 1 ? 4 : static_cast<int>(1 + random() % 8);
  absl::StrAppend(&options.flags, " --slices=6 --global_batch_size=8",
                  random() % 10 == 0 ? " --kv_store=dist_async --max_staleness=2" : "");
  return options;
}

SimulatedCluster::Disk Undisturbed(Options options) {
  static std::map<std::string, SimulatedCluster::Disk> known;
  if (options.shards.size() == 1) options.workers = 1;
  const auto [entry, is_new] = known.try_emplace(
      absl::StrCat(options.flags, options.val_samples, options.has_table, options.shards.size()));
  if (is_new) {
    SimulatedCluster cluster(options);
    cluster.RunFor();
    entry->second = cluster.disk;
  }
  return entry->second;
}

double Figure(const Figures& figures, std::string_view name) {
  const auto figure = std::ranges::find(figures, name, &Figures::value_type::first);
  return figure == figures.end() ? -1 : figure->second;
}

struct Faults {
  int losses = 0;  // That may cost a node a restart.
  bool is_interrupted = false;
};

void Disturb(SimulatedCluster& cluster, const Options& options, Faults& faults) {
  SimulatedNetwork& network = cluster.network();
  const std::string worker = absl::StrCat("worker ", network.Below(options.workers));
  const std::string node =
      network.Chance(0.35) ? absl::StrCat("server ", network.Below(options.servers)) : worker;
  const int64_t kind = network.Below(20);
  faults.losses += kind < 13 ? 1 : 0;
  if (kind < 8) {
    cluster.Kill(node);
  } else if (kind < 12) {
    cluster.Pause(node, absl::Milliseconds(network.Below(6000)));
  } else if (kind == 12) {
    cluster.Stick(worker);
  } else if (kind < 16 && !options.shards_are_private) {
    cluster.Join(static_cast<int>(1 + network.Below(3)));
  } else if (kind == 16) {
    cluster.disk.is_full = !cluster.disk.is_full;
  } else if (kind == 17 && cluster.disk.checkpoints.size() > 1) {
    cluster.disk.checkpoints.erase(std::prev(cluster.disk.checkpoints.end()));  // It is damaged.
  } else if (kind == 18) {
    faults.is_interrupted = true;
    cluster.Interrupt();
  }
}

void ExpectTheResult(const SimulatedCluster::Disk& disk, const Options& job) {
  const SimulatedCluster::Disk undisturbed = Undisturbed(job);
  const bool is_exact = !absl::StrContains(job.flags, "async");
  ASSERT_FALSE(disk.model.empty());
  EXPECT_TRUE(!is_exact || disk.model == undisturbed.model);
  std::array<double, 3> sums = {};
  for (int shard = 0; shard < std::ssize(job.shards); ++shard) {
    for (int64_t sample = 0; sample < job.shards[shard]; ++sample)
      sums = {sums[0] + MetricsOfSample(shard, sample)[0],
              sums[1] + MetricsOfSample(shard, sample)[1], sums[2] + 1};
  }
  ASSERT_EQ(disk.epochs.size(), kEpochs);
  for (int epoch = 0; epoch < kEpochs; ++epoch) {
    const Figures& figures = disk.epochs[epoch];
    EXPECT_EQ(Figure(figures, "epoch"), epoch);
    EXPECT_EQ(Figure(figures, "samples"), sums[2]);
    EXPECT_EQ(Figure(figures, "train_loss"), sums[0] / sums[2]);
    EXPECT_EQ(Figure(figures, "train_squares"), sums[1] / sums[2]);
    EXPECT_LE(Figure(figures, "max_staleness"), 2);
    for (const char* name : {"val_samples", "val_squares", is_exact ? "val_loss" : "steps"})
      EXPECT_EQ(Figure(figures, name), Figure(undisturbed.epochs[epoch], name)) << name;
  }
}

// Returns how it ended.
std::string RunSchedule(uint64_t seed) {
  std::mt19937_64 random(seed);
  const Options job = JobOfSeed(seed, random);
  Options options = job;
  const int max_restarts = random() % 4 == 0 ? 0 : 20;
  absl::StrAppend(&options.flags,
                  " --node_timeout=2 --start_timeout=20 --step_timeout=15 --checkpoint_steps=",
                  random() % 4, " --max_restarts=", max_restarts);
  options.shards_are_private = job.shards.size() > 1 && random() % 2 == 0;
  for (int launch = 0;; ++launch) {
    options.seed = random();
    options.servers = static_cast<int>(1 + random() % 4);
    options.credit_rounds = static_cast<int>(1 + random() % 3);
    options.wire_fault_rate = random() % 3 == 0 ? 0 : 0.01;
    SimulatedCluster cluster(options);
    Faults faults;
    for (int count = launch < 2 ? static_cast<int>(random() % 7) : 0; count > 0; --count) {
      cluster.RunFor(absl::Milliseconds(random() % (random() % 3 == 0 ? 30 : 1200)));
      Disturb(cluster, options, faults);
    }
    // Now and then the scheduler dies.
    const bool dies = launch == 0 && random() % 10 == 0;
    if (!dies) cluster.RunFor(absl::Minutes(10));
    SCOPED_TRACE(cluster.log);
    const std::optional<proto::Outcome>& outcome = cluster.scheduler().outcome();
    if (outcome && outcome->exit_status() == 0) {
      ExpectTheResult(cluster.disk, job);
      return launch > 0          ? "finished after --resume"
             : faults.losses > 0 ? "finished despite losses"
                                 : "finished";
    }
    const bool is_beyond_help = max_restarts == 0 && faults.losses > 0 &&
                                absl::StrContains(cluster.Reason(), " was lost (");
    EXPECT_TRUE(outcome
                    ? is_beyond_help || (faults.is_interrupted && cluster.Reason() == "interrupted")
                    : dies)
        << cluster.Reason();
    if (::testing::Test::HasFailure() || cluster.disk.checkpoints.empty() || random() % 4 == 0)
      return is_beyond_help ? "ended with a named loss" : "stopped";
    options.resume = cluster.disk;
    options.resume->is_full = false;
    options.resume->model.clear();
    if (!options.shards_are_private && options.workers < 100)
      options.workers = static_cast<int>(1 + random() % 8);
  }
}

TEST(Simulation, EveryScheduleEndsWithTheUndisturbedResultOrANamedError) {
  const int64_t first = Setting("LOCKSTEP_FIRST_SEED", 0);
  std::map<std::string, int> endings;
  for (int64_t seed = first; seed < first + Setting("LOCKSTEP_SCHEDULES", 1000); ++seed) {
    ++endings[RunSchedule(seed)];
    ASSERT_FALSE(HasFailure()) << "seed " << seed << "; run it alone with: tools/dev simulate 1 "
                               << seed;
  }
  for (const auto& [ending, count] : endings) std::printf("%d %s\n", count, ending.c_str());
}

}  // namespace
}  // namespace lockstep
