#include "server/round.h"

#include <algorithm>

#include "kvstore/plan.h"

namespace lockstep {

std::shared_ptr<const StepFacts> StepFacts::Of(const proto::Plan& plan, int64_t step) {
  auto facts = std::make_shared<StepFacts>(StepFacts{.step = step, .slices_before = {0}});
  for (const Slice& slice : SlicesOfStep(plan, step - plan.first_step())) {
    facts->samples += slice.positions.size();
    facts->slices_before.push_back(facts->slices_before.back() + (slice.positions.empty() ? 0 : 1));
  }
  if (plan.streamed()) facts->samples = -1;
  return facts;
}

int StepFacts::SlicesIn(TreeNode node) const {
  return slices_before[std::min(node.end(), num_slices())] - slices_before[node.first];
}

Round::Result Round::Add(int64_t step, Contribution contribution) {
  const TreeNode node = contribution.node;
  if (step < facts_->step) return Result::kStale;
  if (step > facts_->step || !node.IsValid(facts_->num_slices()) || facts_->SlicesIn(node) == 0) {
    return Result::kInvalid;
  }
  if (Holds(node)) return Result::kDuplicate;
  for (auto covered = held_.lower_bound(node.first);
       covered != held_.end() && covered->first < node.end(); covered = held_.erase(covered)) {
    slices_held_ -= facts_->SlicesIn(covered->second.node);
  }
  held_.emplace(node.first, std::move(contribution));
  slices_held_ += facts_->SlicesIn(node);
  return is_complete() ? Result::kComplete : Result::kWaiting;
}

bool Round::Holds(TreeNode node) const {
  const auto after = held_.upper_bound(node.first);
  return after != held_.begin() && std::prev(after)->second.node.Covers(node);
}

std::vector<int> Round::MissingSlices() const {
  std::vector<int> missing;
  for (int slice = 0; slice < facts_->num_slices(); ++slice) {
    if (facts_->SlicesIn({slice, 0}) > 0 && !Holds({slice, 0})) missing.push_back(slice);
  }
  return missing;
}

int64_t Round::Samples() const {
  if (facts_->samples >= 0) return facts_->samples;
  int64_t samples = 0;
  for (const auto& [first, held] : held_)
    samples += std::clamp<int64_t>(held.push.samples(), 0, INT32_MAX);
  return samples;
}

bool Round::IsUnused(int tensor) const {
  return std::ranges::all_of(held_, [&](const auto& entry) {
    return std::ranges::count(entry.second.push.unused(), tensor) > 0;
  });
}

void Round::DropValues() {
  for (auto& [first, held] : held_) {
    held.values = {};
    held.rows.clear();
  }
}

Terms Round::terms() const {
  Terms terms;
  std::vector<int> firsts;
  for (const auto& [first, contribution] : held_) {
    firsts.push_back(first);
    terms.values.push_back(contribution.values.floats().data());
  }
  terms.adds = AddsAfterEach(firsts);
  return terms;
}

}  // namespace lockstep
