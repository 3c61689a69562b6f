// A job without a terminal: --detach, `lockstep logs` and `lockstep stop`.

#pragma once

#include <optional>
#include <string>

#include "base/status.h"

namespace lockstep {

// Forks, so call it before any thread exists. The child, which has no terminal, gets nothing. The
// parent shows the log until the job has started or failed, and gets the status to exit with.
absl::StatusOr<std::optional<int>> Detach(const std::string& folder);

// Prints the job's log, and what is added to it until the job ends.
absl::Status FollowLog(const std::string& folder);

// Has the job write a checkpoint and end, and prints its log until it has.
absl::Status StopJob(const std::string& folder);

// Whether the job had a launcher, which was killed or went down with its machine.
bool LauncherWasLost(const std::string& folder);

}  // namespace lockstep
