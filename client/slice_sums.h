#pragma once

#include <vector>

#include "kvstore/client.h"
#include "kvstore/plan.h"

namespace lockstep {

// Takes the tensors that a user's program computes for its slices of one step, adds them up in the
// tree's order, and offers each chunk as soon as it is complete.
class SliceSums {
 public:
  // The first two must outlive it.
  SliceSums(const Layout& layout, Client& client, const std::vector<SliceOwner>& owners);

  // The slices, in the order in which to start them.
  int num_slices() const { return static_cast<int>(leaves_.size()); }
  int SliceAt(int index) const { return leaves_[index].slice; }

  void Start(int index);
  // `groups` has each tensor's index among the optimizers, or -1.
  void SetOptimizers(std::vector<proto::Optimizer> optimizers, std::vector<int> groups);
  void SetSamples(int64_t samples) { samples_ = samples; }
  void AddMetric(const proto::Metric& metric) { lockstep::AddMetric(metric, metrics_); }

  // Takes `scale` times `values` as the tensor's sum over the slice. False if it has one already.
  bool Write(int tensor, std::span<const float> values, float scale);
  // What has not been written is unused: first of the weights, and then of all.
  void EndWeights();
  void EndSlice();

 private:
  struct Leaf {
    int slice = 0;
    TreeNode node;
    int depth = 0;  // On the stack of partial sums.
    int adds = 0;
    bool is_last = false;  // Of its node.
  };

  std::span<float> Buffer(int depth) const {
    return client_.GradientOf({leaf_.node.first + depth, 0});
  }
  void Settle(int tensor);
  void FinishChunk(int chunk);
  void SettleAsUnused(int tensor);
  void Describe(const std::vector<int>& tensors, proto::Exchange::Push& push) const;

  const Layout& layout_;
  Client& client_;
  std::vector<Leaf> leaves_;
  Leaf leaf_;
  std::vector<proto::Optimizer> optimizers_;
  std::vector<int> groups_;
  int64_t samples_ = 0;
  google::protobuf::RepeatedPtrField<proto::Metric> metrics_;  // Of the node.
  std::vector<bool> is_used_;                                  // By any slice of the node.
  std::vector<bool> is_settled_;
  std::vector<int> unsettled_;  // By chunk: its tensors, and for chunk 0 the slice's end.
};

}  // namespace lockstep
