// The job description: from flags, and back to flags.

#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/time/time.h"
#include "base/status.h"
#include "job/command_line.h"
#include "proto/job.pb.h"

namespace lockstep {

inline constexpr int kMaxNodes = 4096;  // Of each role.
inline constexpr int kMaxSlices = 4096;
inline constexpr size_t kMaxModelFileBytes = 4 << 20;
// From a user's signal until torch.distributed's ranks are ended, as under torchrun.
inline constexpr absl::Duration kRanksTimeToStop = absl::Seconds(30);

// Reads the flags that ParseCommandLine has set, and checks each and their combination.
absl::StatusOr<proto::Job> JobFromFlags();

// Those of `line`'s flags that describe the job, to pass on to the scheduler.
std::vector<std::string> JobFlagsOf(const CommandLine& line);

// Fills in the slices and the global batch for `num_workers`, or says why they cannot work.
absl::Status FitToWorkers(int num_workers, proto::Job& job);

// --patience alone goes by val_loss, and the job keeps to that if it resumes with none.
void ImplyKeepBest(proto::Job& job);

// Gives `job` the flags that `from` was given, and checks the result.
absl::Status AdoptFlags(const proto::Job& from, proto::Job& job);

// False for a flag that only says how the job is run, or that another flag stands for.
bool ShapesWeights(std::string_view flag);

// Flags that give the same weights again, with any number of workers and servers.
std::vector<std::string> ReproducingFlags(const proto::Job& job);

// An error if `node` was given a flag with a value other than `job`'s.
absl::Status CheckAgrees(const proto::Job& node, const proto::Job& job);

inline constexpr int kMaxDataThreads = 256;

// The threads that read ahead for each device of a process that has `cores` to itself, and that
// computes on `gpus` GPUs or, with none, on the CPU.
int DataThreads(const proto::Job& job, int cores, int gpus);

bool WasGiven(const proto::Job& job, std::string_view flag);
bool IsSharded(std::string_view path);
std::string ShardPath(std::string_view path, int rank);
inline const std::string& TrainPath(const proto::Job& job) { return job.data_train(); }
inline const std::string& ValPath(const proto::Job& job) {
  return job.val_split() > 0 ? job.data_train() : job.data_val();
}
inline bool UsesSample(const proto::Job& job) {
  return job.data_train().empty() && !job.benchmark();
}

// The most updates that the weights of a step may lack.
inline int Staleness(const proto::Job& job) {
  return job.kv_store() == "dist_async" ? job.max_staleness() : 0;
}

// The arrays of state that the optimizer keeps beside each weight.
inline int NumMoments(const proto::Job& job) {
  if (job.optimizer() == proto::Job::adam || job.optimizer() == proto::Job::adamw) return 2;
  return job.optimizer() == proto::Job::adagrad || job.mom() != 0 ? 1 : 0;
}

inline absl::Duration NodeTimeout(const proto::Job& job) {
  return absl::Seconds(job.node_timeout());
}
inline absl::Duration StartTimeout(const proto::Job& job) {
  return job.start_timeout() > 0 ? absl::Seconds(job.start_timeout()) : 4 * NodeTimeout(job);
}

}  // namespace lockstep
