#pragma once

#include <span>
#include <vector>

#include "kvstore/layout.h"
#include "scheduler/roster.h"

namespace lockstep {

// What the workers found when they opened their data and their model, put together.
struct Survey {
  // Every worker must be ready. Fails if they disagree, or if there is nothing to train on.
  static absl::StatusOr<Survey> Of(const proto::Job& job, std::span<const Member> workers);

  proto::Ready model;  // From a worker that has samples.
  Layout layout;
  std::vector<int64_t> train_shards;  // The samples of each. Data that all workers read is one.
  std::vector<int64_t> val_shards;    // Empty without validation data.
};

}  // namespace lockstep
