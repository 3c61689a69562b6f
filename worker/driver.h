#pragma once

#include "job/environment.h"

namespace lockstep {

// Works for one job and returns the exit status.
absl::StatusOr<int> RunWorker(const NodeOptions& options);

}  // namespace lockstep
