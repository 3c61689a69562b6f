#pragma once

#include "scheduler/effects.h"
#include "scheduler/roster.h"

namespace lockstep {

// The last lines of the log: where the workers' time went, and advice if one part dominates.
void LogClosing(const proto::Job& job, const Roster& roster, SchedulerEffects& effects);

}  // namespace lockstep
