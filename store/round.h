#pragma once

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "absl/time/time.h"
#include "base/bytes.h"
#include "protocol/tree.h"
#include "store/update.h"

namespace lockstep {

// The leaves of the sum's tree that a round waits for: the slices of a step that have samples, or
// the workers of a kvstore that take part. Many rounds share one.
struct Quorum {
  void AddLeaf(bool is_awaited) { before.push_back(before.back() + (is_awaited ? 1 : 0)); }
  int num_leaves() const { return static_cast<int>(before.size()) - 1; }
  int AwaitedIn(TreeNode node) const {
    return before[std::min(node.end(), num_leaves())] - before[std::min(node.first, num_leaves())];
  }

  std::vector<int> before = {0};  // For each leaf, and the end: the awaited leaves before it.
  int64_t samples = 0;            // Of all leaves, in a job of plans.
};

// Collects the pushes for one update, in any order and any grouping into nodes of the tree.
class Round {
 public:
  // Gradients for some distinct rows of a table.
  struct Rows {
    int tensor = 0;
    std::vector<int64_t> ids;
    Bytes values;
  };
  struct Contribution {
    TreeNode node;
    Bytes values;
    std::vector<Rows> rows;  // For tables, in place of values.
    int worker = 0;
    absl::Time arrival;
    int staleness = 0;
    uint64_t counted = 0;  // See kCountedPerSample.
  };

  explicit Round(std::shared_ptr<const Quorum> quorum) : quorum_(std::move(quorum)) {}

  // A node that is already held changes nothing. A larger one replaces those that it covers.
  void Add(Contribution contribution);
  // What is held stays, and is summed even if its leaf is no longer awaited.
  void SetQuorum(std::shared_ptr<const Quorum> quorum);

  const std::map<int, Contribution>& held() const { return held_; }  // By first leaf.
  std::vector<int> MissingLeaves() const;
  bool is_complete() const { return !held_.empty() && awaited_held_ == quorum_->before.back(); }

  // These are for a complete round. The terms point into it, and leave out pushes without values.
  Terms terms() const;
  int64_t Samples() const { return quorum_->samples; }
  // The first worker whose push, in this range or in this tensor's rows, is not finite.
  std::optional<int> SenderOfNonFinite(int tensor, Range range) const;
  void DropValues();

 private:
  bool Holds(TreeNode node) const;

  std::shared_ptr<const Quorum> quorum_;
  std::map<int, Contribution> held_;
  int awaited_held_ = 0;
};

}  // namespace lockstep
