#pragma once

#include <map>
#include <optional>
#include <set>
#include <vector>

#include "proto/exchange.pb.h"
#include "protocol/layout.h"
#include "store/store.h"

namespace lockstep {

// A server's chunks and tables of a model, as entries of its store. Its share of all tables counts
// as one more chunk, kRowsChunk.
//
// It keeps two versions of each chunk. Writing version t + 2 over version t is safe: that round had
// gradients computed from all of version t + 1, so every round of step t is published.
class ModelShare {
 public:
  // One block with its moments, as a checkpoint takes it.
  struct Copy {
    proto::Block block;
    Bytes values;
  };

  static size_t BytesNeeded(const Layout& layout, const proto::Setup& setup);
  // `store` has that many bytes, and must outlive the share.
  absl::Status Fill(const proto::Setup& setup, Layout layout, Store& store);

  const Layout& layout() const { return layout_; }
  bool Owns(int block) const;
  Entry& EntryOf(int block) const;
  const std::map<int, RowTable*>& tables() const { return tables_; }  // By tensor.

  // A load may be late, or come twice, and must then be ignored.
  bool IsOutdated(const proto::Block& load) const {
    return load.generation() != generation_ || loaded_.contains(load.number());
  }
  // False for another server's block, or if `values` has the wrong size.
  bool Load(const proto::Block& block, std::span<const float> values);
  // The block's newest values, or the rows that its table keeps.
  Copy CopyOf(int block, int moments);

  // How many values `rows` name, or nothing unless this server has them all.
  std::optional<int64_t> CountValues(const proto::Exchange::Rows& rows) const;
  // Gradients of rows wait for their worker's next push of kRowsChunk. False if they make no sense.
  bool HoldRows(int worker, const proto::Exchange::Rows& rows, const Bytes& gradients);
  std::vector<Round::Rows> TakeRows(int worker) { return std::exchange(held_rows_[worker], {}); }
  void DropRows() { held_rows_.clear(); }

  // What the sum of a complete round is divided by, to give the gradient.
  double DivisorOf(const Round& round) const;
  // The first phase of --clip_norm: keeps the sum aside, and gives its squared norm by block.
  std::optional<Entry::NonFinite> KeepSum(int chunk, const Round& round,
                                          std::map<int, double>& norms);
  // Makes the next version of `chunk`: from the round, or with a `scale` from the kept sum.
  std::optional<Entry::NonFinite> Update(int chunk, const Round& round,
                                         const proto::Optimizer& optimizer,
                                         std::optional<float> scale);

 private:
  std::vector<int64_t> RowsOf(int block) const;
  bool Write(int block, std::span<const float> values);

  Layout layout_;
  uint64_t seed_ = 0;
  uint32_t generation_ = 0;  // Of the setup.
  std::set<int> loaded_;
  const Store* store_ = nullptr;
  std::map<int, std::vector<Entry*>> entries_;  // By chunk, or by frozen block.
  std::map<int, RowTable*> tables_;
  std::map<int, std::vector<Round::Rows>> held_rows_;  // By worker.
};

}  // namespace lockstep
