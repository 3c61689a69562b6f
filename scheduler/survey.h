#pragma once

#include <vector>

#include "kvstore/layout.h"
#include "proto/checkpoint.pb.h"
#include "scheduler/roster.h"

namespace lockstep {

// What the workers found when they opened their data and their model, put together.
struct Survey {
  // Every worker must be ready. Fails if they disagree, or if there is nothing to train on.
  static absl::StatusOr<Survey> Of(const proto::Job& job, const Roster& roster);

  // Both fail, naming the difference. The first is for a worker that comes later.
  absl::Status CheckWorker(const proto::Job& job, const Member& worker) const;
  absl::Status CheckShard(const proto::Job& job, const Member& worker,
                          const proto::Shard& shard) const;
  // Fails unless this is the model and the training data of the checkpoint.
  absl::Status CheckResumes(const proto::Job& job, const proto::Manifest& manifest) const;

  bool is_native() const { return model.kind() == proto::Ready::NATIVE; }

  proto::Ready model;   // From a worker that has samples.
  std::string witness;  // That worker.
  Layout layout;
  std::vector<proto::Shard> shards;
  std::vector<int64_t> train_shards;  // The samples of each. Data that all workers read is one.
  std::vector<int64_t> val_shards;    // Empty without validation data.
};

// The shards that worker `rank` of `num_workers` opens when it starts.
std::vector<int> HomeShards(int rank, int num_workers, int num_shards);

}  // namespace lockstep
