#pragma once

#include <optional>
#include <span>
#include <vector>

#include "kvstore/layout.h"
#include "proto/control.pb.h"
#include "server/round.h"

namespace lockstep {

// One server's share of the weights and of the optimizer's state.
//
// It keeps two versions of each chunk. Writing version t + 2 over version t is safe: that round had
// gradients computed from all of version t + 1, so every round of step t is published.
class Store {
 public:
  // The floats of `weights` that the constructor needs.
  static int64_t ValuesNeeded(const Layout& layout, int rank, int num_servers);

  // `layout` and the zeroed `weights`, which workers may map, must outlive the store.
  Store(const proto::Job& job, const Layout& layout, int num_servers, std::span<float> weights);

  // Where `version` of `chunk` lies in `weights`.
  int64_t OffsetOf(int chunk, int64_t version) const;
  std::span<float> Values(int chunk, int64_t version) const;

  // These two return the number of a tensor that is no longer finite, if there is one.

  // Makes the next version of `chunk` from the sum of `terms`, multiplying gradients by `scale`.
  std::optional<int> Apply(int chunk, const Terms& terms, const proto::Plan& plan,
                           const StepFacts& facts, float scale = 1);

  // The first phase of --clip_norm: keeps the sum aside.
  std::optional<int> KeepSum(int chunk, const Terms& terms);
  Terms KeptSum(int chunk) const;
  double SquaredNormOfKeptSum(int chunk) const;  // Over its weights alone.

 private:
  int64_t StateOffset(int chunk) const { return chunk / num_servers_ * layout_.chunk_values(); }
  UpdateRule OptimizerRule(const proto::Plan& plan, int64_t step) const;

  const proto::Job job_;
  const Layout& layout_;
  const int num_servers_;
  const std::span<float> weights_;
  std::vector<float> first_moment_;
  std::vector<float> second_moment_;
  std::vector<float> sums_;
};

}  // namespace lockstep
