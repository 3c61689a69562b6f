#pragma once

#include <deque>
#include <vector>

#include "feed/engine.h"
#include "kvstore/client.h"
#include "worker/control_thread.h"

namespace lockstep {

// Moves tensors between the servers and the device while a pass runs. The forward pass waits only
// for the chunks that its next layer reads, and a chunk leaves as soon as the backward pass has
// produced it.
class TensorExchange : public Executor::Listener {
 public:
  // One slice's place in the sum of a tree node. Its sums go on top of a stack of partial sums.
  struct Leaf {
    TreeNode node;
    std::vector<DevicePtr> stack;  // Bottom first.
    int adds = 0;                  // See AddsAfterEach.
    bool completes_node = false;
  };

  // All references must outlive it.
  TensorExchange(const Layout& layout, Client& client, Device& device, DevicePtr tensors,
                 ControlThread& control, Meter& meter)
      : layout_(layout),
        client_(client),
        device_(device),
        tensors_(tensors),
        control_(control),
        meter_(meter) {}

  // The passes from now on use this version of the weights.
  absl::Status UseVersion(int64_t version);

  // The next pass is this slice of the step that reads the version in use. Without a call, a pass
  // pushes nothing.
  void StartLeaf(Leaf leaf);

  // Hands the step's last chunks to the client.
  absl::Status FinishStep();

  // Waits until the servers have taken everything that was pushed.
  absl::Status AwaitPull();

  absl::Status NeedTensors(int64_t end) override;
  absl::Status SumsComplete(int64_t begin) override;

 private:
  struct Download {
    int chunk = 0;
    TreeNode node;
    Event done;
  };

  absl::Status AwaitChunk(int chunk);
  absl::Status OpenStepForPushes();
  void OfferDownloaded();

  const Layout& layout_;
  Client& client_;
  Device& device_;
  const DevicePtr tensors_;
  ControlThread& control_;
  Meter& meter_;

  int64_t version_ = -1;
  int chunks_uploaded_ = 0;  // Of that version, from the first.
  Event uploaded_;
  Leaf leaf_;
  int chunks_unsummed_ = 0;  // Of the leaf, from the first.
  std::deque<Download> downloads_;
};

}  // namespace lockstep
