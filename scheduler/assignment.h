#pragma once

#include <functional>

#include "proto/control.pb.h"
#include "scheduler/effects.h"
#include "scheduler/roster.h"

namespace lockstep {

// Deals the slices of `plan` out evenly among the workers that are `able`, each shard's among those
// that have it open. A slice whose worker is -1 stays so.
//
// Returns what it must wait for first, or "" if it is done. For a shard that has lost its readers
// it asks the other workers, one at a time, to open it. Fails if nothing is left to wait for.
absl::StatusOr<std::string> AssignSlices(Roster& roster,
                                         const std::function<bool(const Member&)>& able,
                                         proto::Plan& plan, SchedulerEffects& effects);

}  // namespace lockstep
