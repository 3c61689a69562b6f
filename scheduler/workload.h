#pragma once

#include <vector>

#include "proto/checkpoint.pb.h"
#include "protocol/layout.h"
#include "scheduler/roster.h"

namespace lockstep {

// The model and the data of a job of plans, as the workers have found them.
struct Workload {
  // Every worker must be ready. Fails if they disagree, or if there is nothing to train on.
  static absl::StatusOr<Workload> Of(const proto::Job& job, const Roster& roster);

  // These fail, naming the difference, if a worker or a shard that it has opened is not the job's.
  absl::Status CheckWorker(const proto::Job& job, const Member& worker) const;
  absl::Status CheckShard(const proto::Job& job, const Member& worker,
                          const proto::Shard& shard) const;
  // Fails unless this is the model and the training data of the checkpoint.
  absl::Status CheckResumes(const proto::Job& job, const proto::Manifest& manifest) const;

  // A manifest without files.
  proto::Manifest Describe(const proto::Job& job, const proto::Cursor& cursor,
                           const proto::Tallies& tallies) const;

  // The samples of each shard, where data that all workers read is one. Empty if there are none.
  std::vector<int64_t> ShardSizes(const proto::Job& job, bool of_validation) const;
  void Serialize(Snapshot& snapshot) { snapshot(model, described_by, layout, shards, metadata); }

  proto::Ready model;        // From a worker that has samples.
  std::string described_by;  // That worker.
  Layout layout;
  std::vector<proto::Shard> shards;
  Metadata metadata;  // For the files of a native model.
};

}  // namespace lockstep
