#pragma once

#include <map>
#include <memory>
#include <set>
#include <vector>

#include "client/plan_client.h"
#include "worker/exchange.h"

namespace lockstep {

// Computes the tasks that the client hands out. One thread gives work to all devices, each with a
// run of its slices; they work at the same time because kernels are only queued.
class Trainer {
 public:
  // All of these must outlive the trainer.
  struct Parts {
    Connections& connections;
    PlanClient& client;
    int data_threads;  // For each device.
    const Graph& graph;
    const std::map<int, Problem>& shards;
    const Layout& layout;
    const std::vector<std::unique_ptr<Device>>& devices;
  };

  explicit Trainer(const Parts& parts) : parts_(parts) {}

  // Does this worker's part of the client's plan. Fails as a wait does if an instruction comes.
  absl::Status Run();

 private:
  absl::Status RunTasks();
  absl::Status StartLanes(const std::vector<int>& slices);
  absl::Status UploadFrozen();
  absl::Status CheckData(const std::vector<int>& slices) const;
  absl::StatusOr<std::deque<Leaf>> LeavesOf(const TaskQueue& tasks);
  absl::StatusOr<Executor::Batch> NextBatch(const Task& task);
  absl::Status Train(const Task& task, const Executor::Batch& batch);
  const proto::Plan& plan() const { return parts_.client.plan(); }

  const Parts parts_;
  int64_t max_batch_ = 0;
  std::vector<Lane> lanes_;
  std::vector<Lane*> slice_lanes_;  // Null for another worker's slice.
  std::optional<DeviceExchange> exchange_;
  std::deque<Leaf> leaves_;  // For the step's tasks that are left.
  int frozen_blocks_uploaded_ = 0;
  int64_t counted_ = 0;   // Of the slices since the last push; see kCountedPerSample.
  std::set<int> pinned_;  // The client's buffers, by slice.
};

}  // namespace lockstep
