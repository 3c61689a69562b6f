#include "server/store.h"

#include <numeric>
#include <ranges>

#include "job/job.h"
#include "server/optimizer.h"

namespace lockstep {
namespace {

using proto::TensorSpec;

Range Padded(const Layout::Part& part) {
  return {part.in_chunk, part.in_chunk + RoundUp(part.size, Layout::kAlignValues)};
}

}  // namespace

int64_t Store::ValuesNeeded(const Layout& layout, int place, int num_servers) {
  return 2 * std::ssize(layout.ChunksOf(place, num_servers)) * layout.chunk_values();
}

absl::StatusOr<Store> Store::Make(const proto::Setup& setup, Layout layout,
                                  std::span<float> weights) {
  Store store;
  store.place_ = setup.place();
  store.num_servers_ = setup.servers_size();
  store.weights_ = weights;
  store.moments_.resize(NumMoments(setup.job()));
  for (std::vector<float>& moment : store.moments_) moment.resize(weights.size() / 2);
  store.sums_.resize(setup.job().clip_norm() > 0 ? weights.size() / 2 : 0);
  for (const int chunk : layout.ChunksOf(store.place_, store.num_servers_)) {
    for (const Layout::Part& part : layout.PartsOf(chunk)) {
      if (part.tensor < setup.skipped_updates_size())
        store.skipped_updates_[{chunk, part.tensor}] = setup.skipped_updates(part.tensor);
    }
  }
  for (auto table = static_cast<int>(layout.tables().begin); table < layout.tables().end; ++table) {
    ASSIGN_OR_RETURN(store.tables_[table],
                     RowTable::Make(layout.tensors()[table], setup.job().seed(), store.place_,
                                    store.num_servers_));
  }
  store.layout_ = std::move(layout);
  return store;
}

bool Store::Owns(int block) const {
  return block >= 0 && block < layout_.num_blocks() &&
         layout_.ServerOfBlock(block, num_servers_) == place_;
}

int64_t Store::OffsetOf(int chunk, int64_t version) const {
  return 2 * StateOffset(chunk) + version % 2 * layout_.chunk_values();
}

std::span<float> Store::Values(int chunk, int64_t version) const {
  return weights_.subspan(OffsetOf(chunk, version), layout_.ChunkRange(chunk).size());
}

RowTable* Store::Table(int tensor) { return tables_.contains(tensor) ? &tables_[tensor] : nullptr; }

std::vector<int64_t> Store::RowsOf(const Layout::Part& part) const {
  const int64_t width = tables_.at(part.tensor).width();
  std::vector<int64_t> rows(part.size / width);
  std::iota(rows.begin(), rows.end(), part.in_tensor / width);
  return rows;
}

bool Store::Load(int block, int64_t version, std::span<const float> values) {
  const size_t size = layout_.BlockValues(block);
  const size_t arrays = values.size() / size;
  if (values.size() % size != 0 || arrays < 1 || arrays > 1 + moments_.size()) return false;
  for (size_t array = 0; array < arrays; ++array) {
    const std::span<const float> from = values.subspan(array * size, size);
    if (layout_.IsChunk(block)) {
      std::ranges::copy(from, array == 0 ? Values(block, version).data()
                                         : &moments_[array - 1][StateOffset(block)]);
    } else {
      const Layout::Part part = layout_.PartsOf(block)[0];
      tables_[part.tensor].Write(RowsOf(part), static_cast<int>(array), from);
    }
  }
  return true;
}

Store::Copy Store::CopyOf(int block, int64_t version) {
  Copy copy;
  copy.block.set_number(block);
  const std::vector<Layout::Part> parts = layout_.PartsOf(block);
  for (const Layout::Part& part : parts)
    copy.block.add_skipped_updates(layout_.IsChunk(block) ? skipped_updates_[{block, part.tensor}]
                                                          : 0);
  if (!layout_.IsChunk(block)) {
    copy.values = Bytes::Own(
        tables_[parts[0].tensor].Fetch(RowsOf(parts[0]), static_cast<int>(moments_.size())));
    return copy;
  }
  const std::span<const float> weights = Values(block, version);
  std::vector<float> values;
  values.reserve(weights.size() * (1 + moments_.size()));
  values.assign(weights.begin(), weights.end());
  for (const std::vector<float>& moment : moments_) {
    const float* first = &moment[StateOffset(block)];
    values.insert(values.end(), first, first + weights.size());
  }
  copy.values = Bytes::Own(std::move(values));
  return copy;
}

void Store::KeepRowsOf(int64_t version) {
  keep_rows_from_ = version;
  for (RowTable& table : std::views::values(tables_)) table.StartCheckpoint();
}

int64_t Store::kept_row_bytes() const {
  int64_t bytes = 0;
  for (const RowTable& table : std::views::values(tables_)) bytes += table.kept_bytes();
  return bytes;
}

std::optional<int> Store::SumRows(const Round& round) {
  for (auto& [tensor, table] : tables_) {
    std::vector<const RowGradients*> gradients;
    for (const Round::Contribution& held : std::views::values(round.held())) {
      for (const RowGradients& rows : held.rows) {
        if (rows.table == tensor) gradients.push_back(&rows);
      }
    }
    if (!table.Sum(gradients)) return tensor;
  }
  return std::nullopt;
}

std::optional<int> Store::KeepSum(int chunk, const Round& round, std::map<int, double>& norms) {
  if (chunk == kRowsChunk) {
    if (const std::optional<int> bad_tensor = SumRows(round)) return bad_tensor;
    for (const auto& [tensor, table] : tables_) {
      for (const auto& [row, norm] : table.SquaredNorms())
        norms[layout_.BlockOfRow(tensor, row)] = norm;
    }
    return std::nullopt;
  }
  const Terms terms = round.terms();
  float* sums = &sums_[StateOffset(chunk)];
  double& norm = norms[chunk] = 0;
  for (const Layout::Part& part : layout_.PartsOf(chunk)) {
    if (!SumAndUpdate(terms, {}, {.after = sums}, Padded(part))) return part.tensor;
    if (layout_.tensors()[part.tensor].kind() != TensorSpec::WEIGHT) continue;
    for (const double value : std::span(sums + part.in_chunk, part.size)) norm += value * value;
  }
  return std::nullopt;
}

// Nothing for a weight that no optimizer has.
std::optional<UpdateRule> Store::WeightRule(const Round& round, const proto::Optimizer& usual,
                                            size_t part, int64_t updates) const {
  const proto::Exchange::Push& push = round.held().begin()->second.push;
  const int group =
      part < static_cast<size_t>(push.groups_size()) ? push.groups(static_cast<int>(part)) : -1;
  if (!push.optimizers().empty() && (group < 0 || group >= push.optimizers_size()))
    return std::nullopt;
  const UpdateRule rule =
      RuleOf(push.optimizers().empty() ? usual : push.optimizers(group), updates);
  return MomentsOf(rule) <= std::ssize(moments_) ? std::optional(rule) : std::nullopt;
}

std::optional<int> Store::Apply(int chunk, const Round& round, const proto::Optimizer& usual,
                                std::optional<float> scale) {
  const int64_t step = round.facts().step;
  const auto finished = [&](UpdateRule rule) {
    rule.samples = static_cast<float>(round.Samples());
    rule.scale = scale.value_or(1);
    return rule;
  };
  if (chunk == kRowsChunk) {
    if (const std::optional<int> bad_tensor = scale ? std::nullopt : SumRows(round))
      return bad_tensor;
    for (auto& [tensor, table] : tables_) {
      const std::optional<UpdateRule> rule =
          WeightRule(round, usual, tensor - layout_.tables().begin, step + 1);
      if (!rule) table.Sum({});
      if (!table.Apply(finished(rule.value_or(UpdateRule())), step >= keep_rows_from_))
        return tensor;
    }
    return std::nullopt;
  }
  const auto state = [&](size_t moment) {
    return moment < moments_.size() ? &moments_[moment][StateOffset(chunk)] : nullptr;
  };
  const UpdateArrays arrays = {Values(chunk, step).data(), Values(chunk, step + 1).data(), state(0),
                               state(1)};
  const Terms terms = scale ? Terms{{&sums_[StateOffset(chunk)]}, {0}} : round.terms();
  const std::vector<Layout::Part> parts = layout_.PartsOf(chunk);
  for (size_t i = 0; i < parts.size(); ++i) {
    const TensorSpec& tensor = layout_.tensors()[parts[i].tensor];
    int64_t& skipped = skipped_updates_[{chunk, parts[i].tensor}];
    std::optional<UpdateRule> rule = UpdateRule();
    if (tensor.kind() == TensorSpec::WEIGHT) rule = WeightRule(round, usual, i, step + 1 - skipped);
    if (tensor.kind() == TensorSpec::STATISTIC)
      rule = {.kind = tensor.has_momentum() ? UpdateRule::kMovingAverage : UpdateRule::kAddMean,
              .momentum = tensor.momentum()};
    if (!rule || round.IsUnused(parts[i].tensor)) {
      ++skipped;
      std::copy_n(arrays.before + parts[i].in_chunk, parts[i].size,
                  arrays.after + parts[i].in_chunk);
    } else if (!SumAndUpdate(terms, finished(*rule), arrays, Padded(parts[i]))) {
      return parts[i].tensor;
    }
  }
  return std::nullopt;
}

}  // namespace lockstep
