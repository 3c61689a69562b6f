#pragma once

#include <map>
#include <memory>
#include <vector>

#include "absl/time/time.h"
#include "base/bytes.h"
#include "kvstore/tree.h"
#include "proto/control.pb.h"
#include "proto/exchange.pb.h"
#include "server/row_table.h"
#include "server/update.h"

namespace lockstep {

// What a plan says about one step. All of the step's rounds share it.
struct StepFacts {
  static std::shared_ptr<const StepFacts> Of(const proto::Plan& plan, int64_t step);

  // The slices under `node` that are not empty.
  int SlicesIn(TreeNode node) const;
  int num_slices() const { return static_cast<int>(slices_before.size()) - 1; }

  int64_t step = 0;
  int64_t samples = 0;  // -1 if only the pushes can tell.
  std::vector<int>
      slices_before;  // For each slice, and the end: those before it that are not empty.
};

// Collects the contributions to one chunk in one step, in any order and any grouping into nodes.
class Round {
 public:
  struct Contribution {
    TreeNode node;
    Bytes values;
    int worker = 0;
    absl::Time arrival;
    proto::Exchange::Push push;
    std::vector<RowGradients> rows;  // For kRowsChunk, in place of values.
  };

  enum class Result : uint8_t { kWaiting, kComplete, kDuplicate, kStale, kInvalid };

  explicit Round(std::shared_ptr<const StepFacts> facts) : facts_(std::move(facts)) {}

  // A node that is already held changes nothing. A larger one replaces those that it covers.
  Result Add(int64_t step, Contribution contribution);

  const StepFacts& facts() const { return *facts_; }
  const std::map<int, Contribution>& held() const { return held_; }  // By first slice.
  std::vector<int> MissingSlices() const;
  bool is_complete() const { return slices_held_ == facts_->slices_before.back(); }

  // Of a complete round.
  int64_t Samples() const;
  bool IsUnused(int tensor) const;  // By every slice.
  void DropValues();

  // Valid while the round is.
  Terms terms() const;

 private:
  bool Holds(TreeNode node) const;

  std::shared_ptr<const StepFacts> facts_;
  std::map<int, Contribution> held_;
  int slices_held_ = 0;
};

}  // namespace lockstep
