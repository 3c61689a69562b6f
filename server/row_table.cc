#include "server/row_table.h"

#include <sys/mman.h>

#include <algorithm>
#include <cmath>

#include "base/text.h"
#include "kvstore/starting_weights.h"
#include "kvstore/tree.h"
#include "server/optimizer.h"

namespace lockstep {

absl::StatusOr<RowTable> RowTable::Make(const proto::TensorSpec& spec, uint64_t seed, int place,
                                        int num_servers) {
  RowTable table;
  table.spec_ = spec;
  table.seed_ = seed;
  table.place_ = place;
  table.num_servers_ = num_servers;
  const int64_t block = BlockRows(table.width());
  table.own_rows_ =
      std::min(spec.shape(0), CeilDiv(CeilDiv(spec.shape(0), block), num_servers) * block);
  const int64_t bytes = table.own_rows_ * (kArrays * table.width() * 4 + 1);
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED)
    return SystemFailure(
        absl::StrCat("cannot reserve ", BytesText(bytes), " for the table ", spec.name()));
  table.memory_ = {memory, [bytes](void* p) { munmap(p, bytes); }};
  return table;
}

bool RowTable::Owns(std::span<const int64_t> ids) const {
  return std::ssize(ids) <= BlockRows(width()) && std::ranges::all_of(ids, [&](int64_t id) {
           return id >= 0 && id < spec_.shape(0) &&
                  ServerOfRow(id, width(), num_servers_) == place_;
         });
}

float* RowTable::Row(int64_t id, int array) {
  const int64_t block = BlockRows(width());
  const int64_t own = id / block / num_servers_ * block + id % block;
  auto* arrays = static_cast<float*>(memory_.get());
  float* row = arrays + (array * own_rows_ + own) * width();
  const bool starts_at_zero =
      array > 0 || spec_.initial_case() == proto::TensorSpec::INITIAL_NOT_SET;
  if (!starts_at_zero &&
      !std::exchange(reinterpret_cast<bool*>(arrays + kArrays * own_rows_ * width())[own], true))
    DrawValues(spec_, seed_, id * width(), {row, static_cast<size_t>(width())});
  return row;
}

std::vector<float> RowTable::Read(std::span<const int64_t> ids, int array, bool undo) {
  std::vector<float> values;
  values.reserve(RoundUp(std::ssize(ids) * width(), Layout::kAlignValues));
  for (const int64_t id : ids) {
    const float* row = Row(id, array);
    if (undo) {
      const auto updated = std::ranges::lower_bound(updated_ids_, id);
      if (updated != updated_ids_.end() && *updated == id)
        row = &before_update_[(updated - updated_ids_.begin()) * width()];
    }
    values.insert(values.end(), row, row + width());
  }
  return values;
}

void RowTable::Write(std::span<const int64_t> ids, int array, std::span<const float> values) {
  // What is about to be overwritten need not be drawn.
  const proto::TensorSpec spec = spec_;
  spec_.set_constant(0);
  for (size_t i = 0; i < ids.size(); ++i)
    std::copy_n(&values[i * width()], width(), Row(ids[i], array));
  spec_ = spec;
}

bool RowTable::Sum(std::span<const RowGradients* const> gradients) {
  std::vector<std::tuple<int64_t, int, const float*>> terms;
  for (const RowGradients* part : gradients) {
    for (size_t i = 0; i < part->ids.size(); ++i)
      terms.emplace_back(part->ids[i], part->slice, &part->values.floats()[i * width()]);
  }
  std::ranges::stable_sort(
      terms, {}, [](const auto& term) { return std::pair(std::get<0>(term), std::get<1>(term)); });
  summed_ids_.clear();
  sums_.clear();
  std::vector<int> slices;
  for (size_t first = 0; first < terms.size(); first += slices.size()) {
    summed_ids_.push_back(std::get<0>(terms[first]));
    slices.clear();
    for (size_t i = first; i < terms.size() && std::get<0>(terms[i]) == summed_ids_.back(); ++i)
      slices.push_back(std::get<1>(terms[i]));
    // The end of `sums_` is the stack.
    const std::vector<int> adds = AddsAfterEach(slices);
    for (size_t i = 0; i < slices.size(); ++i) {
      const float* row = std::get<2>(terms[first + i]);
      sums_.insert(sums_.end(), row, row + width());
      for (int add = 0; add < adds[i]; ++add) {
        const auto top = sums_.end() - width();
        std::transform(top - width(), top, top, top - width(), std::plus());
        sums_.erase(top, sums_.end());
      }
    }
  }
  return std::ranges::all_of(sums_, [](float value) { return std::isfinite(value); });
}

std::map<int64_t, double> RowTable::SquaredNorms() const {
  std::map<int64_t, double> norms;
  for (size_t i = 0; i < summed_ids_.size(); ++i) {
    double& norm = norms[summed_ids_[i] - summed_ids_[i] % BlockRows(width())];
    for (const double value : std::span(sums_).subspan(i * width(), width())) norm += value * value;
  }
  return norms;
}

bool RowTable::Apply(const UpdateRule& rule, bool keep) {
  updated_ids_ = std::exchange(summed_ids_, {});
  for (const int64_t id : std::span(updated_ids_).first(keep ? updated_ids_.size() : 0)) {
    if (fetched_blocks_.contains(id / BlockRows(width())) || kept_.contains(id)) continue;
    for (int array = 0; array < kArrays; ++array) kept_[id][array] = Read({{id}}, array);
  }
  const int64_t padded = RoundUp(std::ssize(updated_ids_) * width(), Layout::kAlignValues);
  std::array<std::vector<float>, kArrays> arrays;
  for (int array = 0; array <= MomentsOf(rule); ++array)
    (arrays[array] = Read(updated_ids_, array)).resize(padded);
  before_update_ = arrays[0];
  sums_.resize(padded);
  const bool is_finite = SumAndUpdate(
      {{sums_.data()}, {0}}, rule,
      {before_update_.data(), arrays[0].data(), arrays[1].data(), arrays[2].data()}, {0, padded});
  for (int array = 0; array <= MomentsOf(rule); ++array) Write(updated_ids_, array, arrays[array]);
  return is_finite;
}

void RowTable::StartCheckpoint() {
  fetched_blocks_.clear();
  kept_.clear();
}

std::vector<float> RowTable::Fetch(std::span<const int64_t> block, int moments) {
  std::vector<float> values;
  const auto first = kept_.lower_bound(block.front());
  const auto end = kept_.upper_bound(block.back());
  for (int array = 0; array <= moments; ++array) {
    std::vector<float> rows = Read(block, array);
    for (auto kept = first; kept != end; ++kept)
      std::ranges::copy(kept->second[array], &rows[(kept->first - block.front()) * width()]);
    values.insert(values.end(), rows.begin(), rows.end());
  }
  kept_.erase(first, end);
  fetched_blocks_.insert(block.front() / BlockRows(width()));
  return values;
}

}  // namespace lockstep
