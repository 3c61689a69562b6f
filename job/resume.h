#pragma once

#include <string>
#include <vector>

#include "base/status.h"
#include "proto/job.pb.h"

namespace lockstep {

struct ResumedJob {
  proto::Job job;
  std::vector<std::string> changes;  // For the log, such as "--lr is 0.01, was 0.1".
};

// The job that goes on from a checkpoint of `stored`, with the flags that `given` was given. Fails,
// naming the difference, where that would no longer be the same run.
absl::StatusOr<ResumedJob> ResumeJob(const proto::Job& stored, const proto::Job& given,
                                     int num_workers);

}  // namespace lockstep
