#pragma once

#include "scheduler/server_group.h"

namespace lockstep {

// Decides which worker runs which slice. It knows which shards each worker has open, and has other
// workers open a shard that has lost its readers.
class Assigner {
 public:
  // Both must outlive it.
  Assigner(Context& context, const ServerGroup& servers) : context_(context), servers_(servers) {}

  bool CanWork(const Member& worker) const { return servers_.IsSetUp(worker); }

  // Shares the slices of `plan` out evenly among the workers that can work, each shard's among
  // those that have it open. A slice whose worker is -1 stays so. If it cannot yet, it returns what
  // the job waits for, in words for the log. It fails if there is nothing left to wait for.
  absl::StatusOr<std::optional<std::string>> Assign(proto::Plan& plan);
  // Whether Assign might ask a worker to open a shard, which makes that worker drop its plan.
  bool LacksReader(const proto::Plan& plan) const;
  // False if the worker was not asked to open it.
  bool OnShardOpened(const Member& worker, int shard, absl::Status result);

  void Serialize(Snapshot& snapshot) { snapshot(adoptions_); }

 private:
  using Workers = std::vector<const Member*>;
  // The shards that a worker has been asked to take over.
  struct Adoptions {
    void Serialize(Snapshot& snapshot) { snapshot(opening, tried); }

    std::optional<int> opening;
    std::map<int, absl::Status> tried;
  };

  std::map<int, Workers> ReadersOfShards(const Workers& workers) const;
  bool SeekReader(int shard, const Workers& workers);

  Context& context_;
  const ServerGroup& servers_;
  PerProcess<Adoptions> adoptions_;
};

}  // namespace lockstep
