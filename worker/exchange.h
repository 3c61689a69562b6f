#pragma once

#include <deque>
#include <span>

#include "client/tensor_client.h"
#include "worker/lanes.h"

namespace lockstep {

// Moves tensors between the servers and the devices while a slice is computed. The forward pass
// waits only for the chunks that its next layer reads, and a chunk leaves as soon as the backward
// pass has produced it.
class DeviceExchange : public Executor::Listener {
 public:
  // It serves one plan. All of these must outlive it.
  DeviceExchange(const Layout& layout, TensorClient& client, std::span<Lane> lanes,
                 Connections& connections)
      : layout_(layout), client_(client), lanes_(lanes), connections_(connections) {}

  // The client is pulling this version of the weights, which the next slices use.
  void UseVersion(int64_t version) {
    if (std::exchange(version_, version) != version) chunks_uploaded_ = 0;
  }

  // Says what becomes of the next backward pass. `details` go with its pushes.
  void StartLeaf(Leaf leaf, proto::Exchange::Push details);

  // Hands the step's last chunks to the client. The devices have then done all of the step.
  absl::Status FinishStep();

  absl::Status NeedTensors(int64_t end) override;
  absl::Status SumsComplete(int64_t begin) override;

 private:
  struct Download {
    int chunk = 0;
    TreeNode node;
    proto::Exchange::Push details;
    // The copy itself, and the other devices' work so far. Only a device's own event shows that it
    // has not failed, and so that its part of the sum is real.
    std::vector<std::pair<Device*, Event>> waits;
  };

  absl::Status SendOff(int chunk);
  void OfferDownloaded();

  const Layout& layout_;
  TensorClient& client_;
  const std::span<Lane> lanes_;
  Connections& connections_;

  int64_t version_ = -1;
  int chunks_uploaded_ = 0;  // Chunks 0 and up, of `version_`.
  Leaf leaf_;
  proto::Exchange::Push details_;
  int chunks_unsummed_ = 0;  // Chunks 0 and up, which the leaf's backward pass has yet to finish.
  std::deque<Download> downloads_;
};

}  // namespace lockstep
