// The first lines of the log: the job in plain words, and warnings about it.

#pragma once

#include "scheduler/context.h"
#include "scheduler/workload.h"

namespace lockstep {

void WarnOfFlagsThatScriptsIgnore(Context& context, bool is_strict);
void LogNodes(Context& context, proto::Ready::Kind kind);
// `origin` says where the weights come from unless there is --init_from.
void LogModel(Context& context, const Workload& workload, std::string_view origin);
void LogData(Context& context, const proto::Plan& plan, const std::vector<int64_t>& val_shards);
void LogFields(Context& context, const Workload& workload);  // Classes, and scaling.
void NoteMxnetDefaults(Context& context);
void LogSteps(Context& context, const proto::Plan& plan);

}  // namespace lockstep
