#pragma once

#include "scheduler/effects.h"
#include "scheduler/roster.h"
#include "scheduler/survey.h"

namespace lockstep {

// The first lines of the log: the plan in plain words, and warnings about it.
void LogOpening(const proto::Job& job, const Roster& roster, const Survey& survey,
                SchedulerEffects& effects);

// Parts of it. A job of keys has only the first, and a user's program learns its steps later.
void LogNodes(const proto::Job& job, const Roster& roster, SchedulerEffects& effects);
void LogSteps(const proto::Job& job, const Roster& roster, const proto::Plan& plan,
              SchedulerEffects& effects);

}  // namespace lockstep
