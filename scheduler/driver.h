#pragma once

#include "job/environment.h"

namespace lockstep {

// Runs one job and returns the exit status.
absl::StatusOr<int> RunScheduler(const NodeOptions& options);

}  // namespace lockstep
