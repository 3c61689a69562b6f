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

// Reads the flags that ParseCommandLine has set, and checks each and their combination.
absl::StatusOr<proto::Job> JobFromFlags();

// Those of `line`'s flags that describe the job, to pass on to the scheduler.
std::vector<std::string> JobFlagsOf(const CommandLine& line);

// Fills in the slices and the global batch for `num_workers`, or says why they cannot work.
absl::Status FitToWorkers(int num_workers, proto::Job& job);

// Flags that give the same weights again, with any number of workers and servers.
std::vector<std::string> ReproducingFlags(const proto::Job& job);

// An error if `node` was given a flag with a value other than `job`'s.
absl::Status CheckAgrees(const proto::Job& node, const proto::Job& job);

bool WasGiven(const proto::Job& job, std::string_view flag);
bool IsSharded(std::string_view path);
std::string ShardPath(std::string_view path, int rank);
inline bool UsesSample(const proto::Job& job) {
  return job.data_train().empty() && !job.benchmark();
}

inline absl::Duration NodeTimeout(const proto::Job& job) {
  return absl::Seconds(job.node_timeout());
}
inline absl::Duration StartTimeout(const proto::Job& job) {
  return job.start_timeout() > 0 ? absl::Seconds(job.start_timeout()) : 4 * NodeTimeout(job);
}

}  // namespace lockstep
