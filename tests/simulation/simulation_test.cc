// Seeded schedules of faults. `tools/dev simulate COUNT [FIRST_SEED]` runs more of them.

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "job/environment.h"
#include "tests/simulation/cluster.h"
#include "tests/support/status.h"

namespace lockstep {
namespace {

using Options = SimulatedCluster::Options;
using Disk = SimulatedCluster::Disk;
using proto::Ready;

constexpr int kEpochs = 3;

int64_t Setting(const char* name, int64_t usual) {
  int64_t value = 0;
  return absl::SimpleAtoi(Variable(name), &value) ? value : usual;
}

bool IsExact(const Options& job) { return !absl::StrContains(job.flags, "async"); }

// What decides the weights.
Options JobOfSeed(uint64_t seed, std::mt19937_64& random) {
  const std::vector<std::string> optimizers = {"--lr=0.1 --mom=0.9", "--optimizer=adam --lr=0.01",
                                               "--lr=0.1 --clip_norm=0.5"};
  Options job = {
      .flags = absl::StrCat("--threads=1 --num_epochs=", kEpochs, " ", optimizers[random() % 3])};
  SimulatedWorkload& workload = job.workload;
  workload.val_samples = random() % 2 == 0 ? 0 : 7;
  if (seed % 250 == 249) {
    job.workers = 128 << (seed / 250 % 4);
    workload.shards = {job.workers * 3 / 2};
    absl::StrAppend(&job.flags, " --slices=", job.workers, " --global_batch_size=", job.workers);
    return job;
  }
  workload.kind = std::array{Ready::NATIVE, Ready::NATIVE, Ready::PROGRAM, Ready::PROGRAM,
                             Ready::KEYS}[random() % 5];
  workload.has_table = random() % 8 == 0;
  workload.shards =
      random() % 3 == 0 ? std::vector<int64_t>{21, 2, 0, 9} : std::vector<int64_t>{27};
  job.workers = workload.shards.size() > 1 ? 4 : static_cast<int>(1 + random() % 8);
  const bool is_asynchronous = random() % (workload.kind == Ready::KEYS ? 3 : 10) == 0;
  absl::StrAppend(&job.flags, " --slices=6 --global_batch_size=8",
                  is_asynchronous ? " --kv_store=dist_async --max_staleness=2" : "");
  if (workload.kind == Ready::NATIVE && workload.val_samples > 0 && seed % 3 == 0)
    job.flags += " --keep_best=val_loss";
  if (workload.kind == Ready::KEYS) {
    workload.has_large_key = random() % 50 == 0;
    workload.deadlocks = !is_asynchronous && job.workers > 1 && random() % 8 == 0;
  }
  return job;
}

struct Result {
  std::string model;
  std::string best;
  std::vector<Figures> epochs;
  std::shared_ptr<WeightHistory> history;
};

Result Undisturbed(Options job) {
  static std::map<std::string, Result> known;
  const SimulatedWorkload& workload = job.workload;
  if (workload.shards.size() == 1) job.workers = 1;
  const auto [entry, is_new] = known.try_emplace(absl::StrCat(
      job.flags, workload.kind, workload.val_samples, workload.has_table, workload.shards.size()));
  if (is_new && workload.kind != Ready::KEYS) {
    job.disk = std::make_shared<Disk>();
    job.history = IsExact(job) ? std::make_shared<WeightHistory>() : nullptr;
    SimulatedCluster cluster(job);
    cluster.RunFor();
    EXPECT_EQ(cluster.violation(), "") << cluster.log;
    EXPECT_THAT(cluster.log, ::testing::HasSubstr("Finished: "));
    entry->second = {job.disk->Model(), job.disk->Best(), job.disk->epochs, job.history};
  }
  return entry->second;
}

double Figure(const Figures& figures, std::string_view name) {
  const auto figure = std::ranges::find(figures, name, &Figures::value_type::first);
  if (figure != figures.end()) return figure->second;
  ADD_FAILURE() << "an epoch lacks the figure " << name;
  return NAN;
}

// The mean of each metric over these shards, and their samples.
std::array<double, 3> MeansOf(const std::vector<int64_t>& shards) {
  std::array<double, 3> sums = {};
  for (int shard = 0; shard < std::ssize(shards); ++shard) {
    for (int64_t sample = 0; sample < shards[shard]; ++sample)
      sums = {sums[0] + MetricsOfSample(shard, sample)[0],
              sums[1] + MetricsOfSample(shard, sample)[1], sums[2] + 1};
  }
  return {sums[0] / sums[2], sums[1] / sums[2], sums[2]};
}

void ExpectTheResult(Disk& disk, const Options& job) {
  const Result undisturbed = Undisturbed(job);
  ASSERT_FALSE(disk.Model().empty());
  EXPECT_TRUE(!IsExact(job) || disk.Model() == undisturbed.model);
  EXPECT_EQ(disk.Best().empty(), !absl::StrContains(job.flags, "keep_best"));
  EXPECT_TRUE(!IsExact(job) || disk.Best() == undisturbed.best);
  const SimulatedWorkload& workload = job.workload;
  const auto [loss, squares, samples] = MeansOf(workload.shards);
  const int val_passes = workload.kind == Ready::PROGRAM ? 2 : 1;
  const size_t val_shards = workload.kind == Ready::PROGRAM ? workload.shards.size() : 1;
  const auto [ignored, val_squares, val_samples] =
      MeansOf(std::vector(val_shards, workload.val_samples));
  ASSERT_EQ(disk.epochs.size(), kEpochs);
  ASSERT_EQ(undisturbed.epochs.size(), kEpochs);
  for (int epoch = 0; epoch < kEpochs; ++epoch) {
    const Figures& figures = disk.epochs[epoch];
    EXPECT_EQ(Figure(figures, "epoch"), epoch);
    EXPECT_EQ(Figure(figures, "steps"), Figure(undisturbed.epochs[epoch], "steps"));
    EXPECT_EQ(Figure(figures, "samples"), samples);
    EXPECT_EQ(Figure(figures, "train_loss"), loss);
    EXPECT_EQ(Figure(figures, "train_squares"), squares);
    EXPECT_TRUE(IsExact(job) || Figure(figures, "max_staleness") <= 2);
    if (workload.val_samples == 0) continue;
    EXPECT_EQ(Figure(figures, "val_samples"), val_passes * val_samples);
    EXPECT_EQ(Figure(figures, "val_squares"), val_squares);
    EXPECT_TRUE(!IsExact(job) ||
                Figure(figures, "val_loss") == Figure(undisturbed.epochs[epoch], "val_loss"));
  }
}

// What has struck a launch, and so which ways of ending it has an excuse for.
struct Faults {
  bool has_struck_worker = false;  // Killed, terminated, paused or stuck.
  bool has_struck_server = false;
  bool has_stuck_worker = false;
  bool is_interrupted = false;
  bool has_disk_error = false;
  bool has_damage = false;
};

void Disturb(SimulatedCluster& cluster, const Options& options, Faults& faults) {
  SimulatedNetwork& network = cluster.network();
  if (options.keeps_journal && network.Chance(0.5)) {
    cluster.KillScheduler(absl::Milliseconds(network.Below(network.Chance(0.2) ? 30'000 : 300)));
    if (network.Chance(0.5)) return;
  }
  const std::string worker = absl::StrCat("worker ", network.Below(options.workers));
  const bool is_server = network.Chance(0.35);
  const std::string node =
      is_server ? absl::StrCat("server ", network.Below(options.servers)) : worker;
  MemoryFileSystem& files = cluster.disk().files;
  const std::vector<std::string> checkpoints = ListCheckpoints(SimulatedCluster::kRunFolder, files);
  const bool has_streams =
      options.workload.kind == Ready::PROGRAM && options.workload.shards.size() > 1;
  const int64_t kind = network.Below(options.has_slow_disk ? 24 : 20);
  if (kind < 13) {
    const bool has_struck = kind < 8 ? cluster.Kill(node)
                            : kind < 12
                                ? cluster.Pause(node, absl::Milliseconds(network.Below(6000)))
                                : cluster.Stick(worker);
    (is_server && kind < 12 ? faults.has_struck_server : faults.has_struck_worker) |= has_struck;
    faults.has_stuck_worker |= has_struck && kind == 12;
  } else if (kind < 16 && !options.workload.shards_are_private && !has_streams) {
    cluster.Join(static_cast<int>(1 + network.Below(3)));
  } else if (kind == 16) {
    const double rate = network.Chance(0.5) ? 1 : 0.05;
    const absl::Time until = network.now() + absl::Milliseconds(network.Below(1000));
    files.fails = [&network, &faults, rate, until] {
      const bool fails = network.now() < until && network.Chance(rate);
      faults.has_disk_error |= fails;
      return fails;
    };
  } else if (kind == 17 && checkpoints.size() > 1) {
    files.Damage(checkpoints[0] + (network.Chance(0.5) ? "/manifest" : "/model.safetensors"));
    faults.has_damage = true;
  } else if (kind == 18) {
    faults.is_interrupted = true;
    cluster.Interrupt();
  } else if (kind == 20 || kind == 21) {
    cluster.StallDisk(absl::Milliseconds(network.Below(10'000)));
  } else if (kind > 21) {
    (is_server ? faults.has_struck_server : faults.has_struck_worker) |= cluster.Terminate(node);
  }
}

// Names a job's failure, or returns "" if no fault excuses it.
std::string NameOfFailure(const std::string& reason, const std::string& log, const Options& job,
                          const Faults& faults, int max_restarts) {
  const auto says = [&](std::string_view words) { return absl::StrContains(reason, words); };
  const Ready::Kind kind = job.workload.kind;
  if (faults.is_interrupted && reason == "interrupted") return "interrupted";
  if (faults.has_disk_error && says("the disk has failed")) return "no room for the model";
  if ((faults.has_disk_error || faults.has_damage) && says("the scheduler that took over cannot"))
    return "damage found by a takeover";
  if (job.workload.deadlocks && says("the workers wait for one another")) return "deadlock named";
  if (!faults.has_struck_worker && !faults.has_struck_server) return "";
  if (absl::StrContains(
          log, reason.substr(0, reason.find(" exited with status ")) + " has registered already"))
    return "a killed process registered after its restart had begun";
  if (kind != Ready::NATIVE && reason.ends_with(" was killed")) return "killed after it had left";
  // A worker is lost after the others have finished, and needs them to redo the last steps.
  if (kind == Ready::PROGRAM && absl::StrContains(log, " is damaged (") &&
      says("no other worker has the data of"))
    return "streams gone after a damaged checkpoint";
  if (kind == Ready::KEYS && faults.has_stuck_worker && says("the job has made no progress"))
    return "stuck worker named";
  return (max_restarts == 0 || kind == Ready::KEYS) && says(" was lost (") ? "loss named" : "";
}

// Returns how it ended. `takeovers` counts the jobs that finish under another scheduler.
std::string RunSchedule(uint64_t seed, const Options& job, std::mt19937_64& random,
                        std::map<Ready::Kind, int64_t>& takeovers) {
  Options options = job;
  const int max_restarts = random() % 4 == 0 ? 0 : 20;
  absl::StrAppend(&options.flags,
                  " --node_timeout=2 --start_timeout=20 --step_timeout=15 --checkpoint_steps=",
                  random() % 4, " --max_restarts=", max_restarts);
  options.workload.shards_are_private = job.workload.shards.size() > 1 && random() % 2 == 0;
  options.history = Undisturbed(job).history;
  options.has_slow_disk = seed % 2 == 1;  // These also meet stalls and SIGTERM.
  options.keeps_journal = seed % 4 < 2;   // And these the scheduler's death.
  MemoryFileSystem& files = options.disk->files;
  for (int launch = 0;; ++launch) {
    options.seed = seed ^ random();
    options.servers = static_cast<int>(1 + random() % 4);
    options.credit_rounds = static_cast<int>(1 + random() % 3);
    options.sharing_rate = static_cast<double>(random() % 3) / 2;
    options.wire_fault_rate = random() % 3 == 0 ? 0 : 0.01;
    Faults faults;
    std::optional<SimulatedCluster> cluster(std::in_place, options);
    const int most_faults = launch >= 2 ? 0 : job.workload.kind == Ready::KEYS ? 1 : 6;
    for (auto count = random() % (most_faults + 1); count > 0 && cluster->Step(); --count) {
      cluster->RunFor(absl::Milliseconds(random() % (random() % 3 == 0 ? 30 : 800)));
      if (!cluster->scheduler().outcome()) Disturb(*cluster, options, faults);
    }
    const bool loses_power = launch == 0 && random() % 10 == 0 && job.workload.kind != Ready::KEYS;
    if (!loses_power) cluster->RunFor(absl::Minutes(10));
    const std::string log = cluster->log;
    SCOPED_TRACE(log);
    EXPECT_EQ(cluster->violation(), "");
    EXPECT_THAT(log,
                ::testing::Not(::testing::HasSubstr("has computed its first slice otherwise")));
    const proto::JobStatus status = cluster->Status();
    // What the job has called safe must be, however it ended.
    cluster->CutPower(random);
    cluster.reset();
    files.fails = [] { return false; };
    if (status.has_outcome() && status.outcome().exit_status() == 0) {
      EXPECT_FALSE(job.workload.deadlocks);
      if (job.workload.kind != Ready::KEYS) ExpectTheResult(*options.disk, job);
      if (absl::StrContains(log, " takes over")) ++takeovers[job.workload.kind];
      return launch > 0                              ? "finished after --resume"
             : absl::StrContains(log, " was lost (") ? "finished despite losses"
                                                     : "finished";
    }
    std::string ending = !status.has_outcome() ? (loses_power ? "power cut" : "")
                                               : NameOfFailure(status.outcome().reason(), log, job,
                                                               faults, max_restarts);
    EXPECT_NE(ending, "") << "the job hangs, or has failed without an excuse";
    FoundCheckpoint found = OpenLatestCheckpoint(SimulatedCluster::kRunFolder, files);
    if (status.has_checkpoint_step() && !faults.has_damage && !faults.has_disk_error) {
      EXPECT_GE(found.checkpoint.ok() ? found.checkpoint->manifest.step() : -1,
                status.checkpoint_step());
    }
    if (::testing::Test::HasFailure() || !found.checkpoint.ok() || random() % 4 == 0) return ending;
    options.resumed = *std::move(found.checkpoint);
    const bool has_own_data =
        options.workload.shards_are_private ||
        (job.workload.kind == Ready::PROGRAM && job.workload.shards.size() > 1);
    if (!has_own_data && options.workers < 100)
      options.workers = static_cast<int>(1 + random() % 8);
  }
}

std::string EndingOf(uint64_t seed) {
  std::mt19937_64 random(seed);
  const Options job = JobOfSeed(seed, random);
  std::map<Ready::Kind, int64_t> takeovers;
  return RunSchedule(seed, job, random, takeovers);
}

// In this schedule, workers join during validation while a lost worker's shard has no reader.
TEST(Simulation, NoWorkerIsAskedToOpenAShardWhileItValidates) {
  EXPECT_EQ(EndingOf(25326), "finished despite losses");
}

// In this one, a stream's worker is lost just after it alone has finished and reported a step.
TEST(Simulation, ANewcomerCountsStepsAsTheWorkerDoesThatGaveItsState) {
  EXPECT_EQ(EndingOf(16267), "finished despite losses");
}

TEST(Simulation, EveryScheduleEndsWithTheUndisturbedResultOrANamedError) {
  const int64_t first = Setting("LOCKSTEP_FIRST_SEED", 0);
  const int64_t count = Setting("LOCKSTEP_SCHEDULES", 1000);
  std::map<std::string, int64_t> endings;
  std::map<Ready::Kind, int64_t> takeovers;
  for (int64_t seed = first; seed < first + count; ++seed) {
    std::mt19937_64 random(seed);
    const Options job = JobOfSeed(seed, random);
    ++endings[Ready::Kind_Name(job.workload.kind) + ": " +
              RunSchedule(seed, job, random, takeovers)];
    ASSERT_FALSE(HasFailure()) << "seed " << seed << "; run it alone with: tools/dev simulate 1 "
                               << seed;
  }
  for (const auto& [kind, times] : takeovers)
    endings[Ready::Kind_Name(kind) + ": of the finished, after a takeover"] = times;
  for (const auto& [ending, times] : endings) std::printf("%6ld %s\n", times, ending.c_str());
  // The least share of each ending, per thousand. With less, the faults have stopped striking, or
  // the jobs have stopped surviving them.
  const std::map<std::string, int64_t> least = {{"NATIVE: finished despite losses", 100},
                                                {"NATIVE: finished after --resume", 20},
                                                {"NATIVE: of the finished, after a takeover", 80},
                                                {"NATIVE: interrupted", 1},
                                                {"NATIVE: loss named", 1},
                                                {"PROGRAM: finished despite losses", 100},
                                                {"PROGRAM: finished after --resume", 20},
                                                {"PROGRAM: of the finished, after a takeover", 80},
                                                {"PROGRAM: interrupted", 1},
                                                {"PROGRAM: loss named", 1},
                                                {"KEYS: finished", 70},
                                                {"KEYS: of the finished, after a takeover", 5},
                                                {"KEYS: loss named", 10},
                                                {"KEYS: deadlock named", 3}};
  for (const auto& [ending, share] : least)
    EXPECT_GE(endings[ending], count / 1000 * share) << ending;
}

}  // namespace
}  // namespace lockstep
