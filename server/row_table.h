#pragma once

#include <array>
#include <map>
#include <memory>
#include <set>
#include <span>
#include <vector>

#include "base/bytes.h"
#include "base/status.h"
#include "proto/tensor.pb.h"
#include "server/update.h"

namespace lockstep {

// Gradients for some distinct rows. `slice` is their leaf in the tree of the sum.
struct RowGradients {
  int table = 0;
  int slice = 0;
  std::vector<int64_t> ids;
  Bytes values;
};

// One server's rows of a row-sparse table, with the optimizer's state for them. A row is drawn and
// gets memory when it is first used, and an update touches only its own rows, so no step's cost
// depends on the table's size. Array 0 holds the values, and 1 and 2 the moments.
class RowTable {
 public:
  // `spec` has passed CheckTable.
  static absl::StatusOr<RowTable> Make(const proto::TensorSpec& spec, uint64_t seed, int place,
                                       int num_servers);

  int64_t width() const { return spec_.shape(1); }
  bool Owns(std::span<const int64_t> ids) const;

  // With `undo`, as they were before the last update.
  std::vector<float> Read(std::span<const int64_t> ids, int array = 0, bool undo = false);
  void Write(std::span<const int64_t> ids, int array, std::span<const float> values);

  // An update has two phases. Both return whether their results are finite.
  bool Sum(std::span<const RowGradients* const> gradients);
  std::map<int64_t, double> SquaredNorms() const;  // Of the sum, by the first row of each block.
  // With `keep`, Fetch goes on giving what the rows hold now.
  bool Apply(const UpdateRule& rule, bool keep = false);

  // For a checkpoint, which fetches each block once.
  void StartCheckpoint();
  std::vector<float> Fetch(std::span<const int64_t> block, int moments);
  int64_t kept_bytes() const { return std::ssize(kept_) * width() * kArrays * 4; }

 private:
  static constexpr int kArrays = 3;

  float* Row(int64_t id, int array);

  proto::TensorSpec spec_;
  uint64_t seed_ = 0;
  int place_ = 0;
  int num_servers_ = 1;
  int64_t own_rows_ = 0;
  std::shared_ptr<void> memory_;  // The arrays, and then a byte for each row: whether it is drawn.

  std::vector<int64_t> summed_ids_;  // Sorted.
  std::vector<float> sums_;
  std::vector<int64_t> updated_ids_;  // Sorted.
  std::vector<float> before_update_;

  std::set<int64_t> fetched_blocks_;
  std::map<int64_t, std::array<std::vector<float>, kArrays>> kept_;
};

}  // namespace lockstep
