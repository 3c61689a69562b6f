#pragma once

#include "scheduler/effects.h"
#include "scheduler/roster.h"
#include "scheduler/survey.h"

namespace lockstep {

// The first lines of the log: the plan in plain words, and warnings about it.
void LogOpening(const proto::Job& job, const Roster& roster, const Survey& survey,
                const proto::Plan& plan, SchedulerEffects& effects);

}  // namespace lockstep
