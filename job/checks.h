#pragma once

#include "base/status.h"
#include "proto/job.pb.h"

namespace lockstep {

// Refuses values out of range, flags that contradict each other, and flags that would be ignored.
absl::Status CheckJob(const proto::Job& job);

absl::Status CheckStoreName(const std::string& name);

}  // namespace lockstep
