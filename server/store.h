#pragma once

#include <map>
#include <optional>
#include <span>
#include <vector>

#include "kvstore/layout.h"
#include "proto/control.pb.h"
#include "server/round.h"
#include "server/row_table.h"

namespace lockstep {

// One server's share of the weights and of the optimizer's state. Its share of all tables counts
// as one more chunk, kRowsChunk.
//
// It keeps two versions of each chunk. Writing version t + 2 over version t is safe: that round had
// gradients computed from all of version t + 1, so every round of step t is published.
class Store {
 public:
  // One block with its moments, as a checkpoint takes it.
  struct Copy {
    proto::Block block;
    Bytes values;
  };

  // The floats of `weights` that Make needs.
  static int64_t ValuesNeeded(const Layout& layout, int place, int num_servers);

  // The zeroed `weights`, which workers may map, must outlive the store.
  static absl::StatusOr<Store> Make(const proto::Setup& setup, Layout layout,
                                    std::span<float> weights);

  const Layout& layout() const { return layout_; }
  bool Owns(int block) const;
  // Where `version` of `chunk` lies in `weights`.
  int64_t OffsetOf(int chunk, int64_t version) const;
  std::span<float> Values(int chunk, int64_t version) const;
  RowTable* Table(int tensor);  // Null if it is none.

  // False if `values` has the wrong size.
  bool Load(int block, int64_t version, std::span<const float> values);
  Copy CopyOf(int block, int64_t version);
  // From this version on, tables keep the rows that they change until CopyOf has taken them.
  void KeepRowsOf(int64_t version);
  int64_t kept_row_bytes() const;

  // These two return the number of a tensor that is no longer finite, if there is one.
  // The first phase of --clip_norm: keeps the sum aside, and gives its squared norm by block.
  std::optional<int> KeepSum(int chunk, const Round& round, std::map<int, double>& norms);
  // Makes the next version of `chunk`: from the round, or with a `scale` from the kept sum.
  std::optional<int> Apply(int chunk, const Round& round, const proto::Optimizer& usual,
                           std::optional<float> scale);

 private:
  int64_t StateOffset(int chunk) const { return chunk / num_servers_ * layout_.chunk_values(); }
  std::optional<int> SumRows(const Round& round);
  std::optional<UpdateRule> WeightRule(const Round& round, const proto::Optimizer& usual,
                                       size_t part, int64_t updates) const;
  std::vector<int64_t> RowsOf(const Layout::Part& part) const;

  Layout layout_;
  int place_ = 0;
  int num_servers_ = 1;
  std::span<float> weights_;
  std::vector<std::vector<float>> moments_;
  std::vector<float> sums_;
  std::map<std::pair<int, int>, int64_t> skipped_updates_;  // By chunk and tensor.
  std::map<int, RowTable> tables_;
  int64_t keep_rows_from_ = INT64_MAX;
};

}  // namespace lockstep
