#include <gflags/gflags.h>

#include <algorithm>
#include <cstdio>
#include <ranges>

#include "base/clock.h"
#include "client/open_store.h"
#include "job/job.h"
#include "tools/cli/commands.h"
#include "tools/cli/machine.h"
#include "tools/launcher/launch.h"

DEFINE_double(megabytes, 102, "The size of the array.");
DEFINE_int32(rounds, 0, "The rounds to time. 0 chooses by the size.");
DEFINE_bool(
    copy, false,
    "Push from, and pull into, arrays of the program's own. By default both are the store's.");

namespace lockstep {
namespace {

constexpr std::string_view kWorkerWord = "pushpull-worker";
constexpr int kWarmUpRounds = 2;

// Every worker runs as many, so they follow from the flags alone.
int Rounds() {
  return FLAGS_rounds > 0 ? FLAGS_rounds
                          : static_cast<int>(std::clamp(2000 / FLAGS_megabytes, 10.0, 3000.0));
}

// So that a wrong result cannot pass for a fast one.
absl::Status CheckResult(const KeyClient& client, const std::vector<float>& out,
                         const proto::Optimizer& sgd) {
  double velocity = 0;
  double expected = 0;
  for (int round = 0; round < Rounds() + kWarmUpRounds; ++round) {
    velocity = sgd.momentum() * velocity + client.setup().num_workers();
    expected -= sgd.lr() * velocity;
  }
  std::vector<std::span<const float>> pieces = {out};
  for (const Bytes& piece : client.keys().at("w").pieces) pieces.push_back(piece.floats());
  for (const float value : std::views::join(pieces)) {
    if (!(std::abs(value - expected) < 1e-3 * std::abs(expected)))
      return Failure("the rounds gave ", value, " in place of ", expected);
  }
  return absl::OkStatus();
}

absl::Status RunRounds() {
  ASSIGN_OR_RETURN(const std::unique_ptr<KeyClient> store, OpenStore("dist_sync", nullptr));
  KeyClient& client = *store;
  const int64_t count = std::max<int64_t>(1, std::llround(FLAGS_megabytes * 250'000));
  std::vector<float> own(count);
  RETURN_IF_ERROR(client.Init("w", {count}, own));
  proto::Optimizer sgd;
  sgd.set_lr(0.001);
  sgd.set_momentum(0.9);
  sgd.set_epsilon(1e-8);
  RETURN_IF_ERROR(client.SetOptimizer(sgd));
  ASSIGN_OR_RETURN(const std::span<float> buffer, client.Buffer("w"));
  if (!FLAGS_copy) own = std::vector<float>();
  const std::span<float> gradient = FLAGS_copy ? own : buffer;
  std::ranges::fill(gradient, 1);
  std::vector<float> out(own.size());
  std::vector<double> times;
  for (int round = -kWarmUpRounds; round < Rounds(); ++round) {
    const absl::Time start = MonotonicNow();
    ASSIGN_OR_RETURN(const KeyClient::Handle handle,
                     client.Start({"w", gradient, /*pulls=*/true, out}));
    RETURN_IF_ERROR(client.queue().Await(handle));
    if (round >= 0) times.push_back(absl::ToDoubleMilliseconds(MonotonicNow() - start));
  }
  if (client.setup().job().gc_type() != "2bit") RETURN_IF_ERROR(CheckResult(client, out, sgd));
  std::ranges::sort(times);
  if (client.rank() == 0) {
    std::puts(FiguresJson({{"milliseconds", times[times.size() / 2]},
                           {"fastest", times.front()},
                           {"slowest", times.back()},
                           {"rounds", Rounds()},
                           {"megabytes", FLAGS_megabytes},
                           {"workers", client.setup().num_workers()},
                           {"servers", client.setup().servers_size()}})
                  .c_str());
  }
  return client.Leave();
}

}  // namespace

absl::StatusOr<int> BenchCommand(const CommandLine& line) {
  if (line.rest == std::vector<std::string>{"machine"}) {
    std::puts(FiguresJson(MeasureMachine()).c_str());
    return 0;
  }
  if (line.rest.size() != 1 || (line.rest[0] != "pushpull" && line.rest[0] != kWorkerWord))
    return BadInput(
        "usage: lockstep bench pushpull [-n WORKERS] [-s SERVERS] --megabytes=X, or lockstep bench "
        "machine");
  if (!(FLAGS_megabytes > 0 && FLAGS_megabytes <= 100'000) || FLAGS_rounds < 0 ||
      FLAGS_rounds > 1'000'000)
    return BadInput(
        "--megabytes must be above 0 and at most 100000, and --rounds from 0 to 1000000");
  if (line.rest[0] == kWorkerWord) {
    KeepFreedMemory();
    RETURN_IF_ERROR(RunRounds());
    return 0;
  }
  std::error_code error;
  std::string folder = std::filesystem::temp_directory_path(error) / "lockstep-bench-XXXXXX";
  const bool is_temporary = !WasGiven("out");
  if (is_temporary && mkdtemp(folder.data()) == nullptr)
    return SystemFailure("cannot make a temporary folder");
  CommandLine launch = line;
  launch.rest = {"lockstep",
                 "bench",
                 std::string(kWorkerWord),
                 "--megabytes=" + NumberText(FLAGS_megabytes),
                 absl::StrCat("--rounds=", FLAGS_rounds),
                 absl::StrCat("--copy=", FLAGS_copy)};
  absl::StatusOr<LaunchPlan> plan = LaunchPlan::Of(launch);
  if (plan.ok()) plan->shows_only_program = true;
  if (plan.ok() && is_temporary) plan->job.set_out(folder);
  absl::StatusOr<int> exit_status = plan.ok() ? Launch(*plan) : plan.status();
  if (is_temporary) std::filesystem::remove_all(folder, error);
  return exit_status;
}

}  // namespace lockstep
