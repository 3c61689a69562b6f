#pragma once

#include "tools/launcher/launch_plan.h"

namespace lockstep {

// Runs the job, and returns its exit status. When it returns, the job's processes are gone.
absl::StatusOr<int> Launch(LaunchPlan plan);

}  // namespace lockstep
