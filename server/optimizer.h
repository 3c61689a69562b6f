#pragma once

#include "proto/tensor.pb.h"
#include "server/update.h"

namespace lockstep {

// The job's optimizer at the learning rate `rate`.
proto::Optimizer OptimizerOf(const proto::Job& job, double rate);

// The rule for a tensor's update number `updates`, which counts from 1.
UpdateRule RuleOf(const proto::Optimizer& optimizer, int64_t updates);

// The arrays of state that `rule` reads and writes.
int MomentsOf(const UpdateRule& rule);

}  // namespace lockstep
