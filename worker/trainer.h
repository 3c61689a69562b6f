#pragma once

#include <memory>
#include <vector>

#include "feed/engine.h"
#include "worker/exchange.h"

namespace lockstep {

// Carries out this worker's part of the scheduler's plans.
class Trainer {
 public:
  // All of these must outlive the trainer.
  struct Parts {
    const proto::Job& job;
    int rank;
    const Problem& problem;
    const Layout& layout;
    Device& device;
    Client& client;
    ControlThread& control;
    Meter& meter;
  };

  explicit Trainer(const Parts& parts) : parts_(parts) {}

  absl::Status Run(const proto::Plan& plan);

 private:
  absl::Status Prepare(const proto::Plan& plan);
  absl::Status TrainStep(const proto::Plan& plan, int64_t index);
  absl::Status TrainNode(TreeNode node, const std::vector<SliceOwner>& owners);
  absl::Status Validate(const proto::Plan& plan);
  absl::StatusOr<Executor::Batch> NextBatch();

  const Parts parts_;
  int64_t max_batch_ = 0;
  std::optional<Engine> engine_;
  std::optional<TensorExchange> exchange_;
  std::vector<DeviceBuffer> partial_sums_;  // Above the engine's own, which is the stack's bottom.
};

}  // namespace lockstep
