#pragma once

#include "job/environment.h"

namespace lockstep {

// Serves one job, on one thread, and returns the exit status.
absl::StatusOr<int> RunServer(const NodeOptions& options);

}  // namespace lockstep
