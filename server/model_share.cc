#include "server/model_share.h"

#include <numeric>

#include "protocol/starting_weights.h"

namespace lockstep {

namespace {

Policy PolicyFor(const proto::TensorSpec& spec, const proto::Optimizer& optimizer) {
  if (spec.kind() == proto::TensorSpec::METRIC) return {Policy::kSum};
  if (spec.kind() == proto::TensorSpec::STATISTIC)
    return {.kind = Policy::kStatistic, .momentum = spec.momentum()};
  return {Policy::kOptimize, &optimizer};
}

}  // namespace

size_t ModelShare::BytesNeeded(const Layout& layout, const proto::Setup& setup) {
  return 2 * layout.ChunksOf(setup.place(), setup.servers_size()).size() * layout.ChunkBytes(0) +
         CeilDiv(layout.frozen_blocks().size(), setup.servers_size()) * Layout::kMaxChunkValues *
             sizeof(float);
}

absl::Status ModelShare::Fill(const proto::Setup& setup, Layout layout, Store& store) {
  layout_ = std::move(layout);
  seed_ = setup.job().seed();
  generation_ = setup.generation();
  store_ = &store;
  for (const int chunk : layout_.ChunksOf(store.place(), store.num_servers())) {
    std::vector<Entry::Part> parts;
    for (const Layout::Part& part : layout_.PartsOf(chunk))
      parts.push_back({part.tensor, {part.in_chunk, part.in_chunk + part.size}, setup.step()});
    entries_[chunk] = {store.AddArray(parts, layout_.ChunkRange(chunk).size(), /*versions=*/2)};
  }
  for (int block = layout_.num_chunks(); !layout_.HoldsRows(block); ++block) {
    if (Owns(block))
      entries_[block] = {store.AddArray({}, layout_.BlockValues(block), /*versions=*/1)};
  }
  for (auto table = static_cast<int>(layout_.tables().begin); table < layout_.tables().end;
       ++table) {
    ASSIGN_OR_RETURN(tables_[table],
                     store.AddTable(table, layout_.tensors()[table], setup.job().seed()));
    tables_[table]->parts[0].updates =
        setup.step() - (table < setup.skipped_updates_size() ? setup.skipped_updates(table) : 0);
    entries_[kRowsChunk].push_back(tables_[table]);
  }
  return absl::OkStatus();
}

bool ModelShare::Owns(int block) const {
  return block >= 0 && block < layout_.num_blocks() &&
         layout_.ServerOfBlock(block, store_->num_servers()) == store_->place();
}

Entry& ModelShare::EntryOf(int block) const {
  if (!layout_.HoldsRows(block)) return *entries_.at(block)[0];
  return *tables_.at(layout_.PartsOf(block)[0].tensor);
}

std::vector<int64_t> ModelShare::RowsOf(int block) const {
  if (!layout_.HoldsRows(block)) return {};
  const Layout::Part part = layout_.PartsOf(block)[0];
  const int64_t width = layout_.tensors()[part.tensor].shape(1);
  std::vector<int64_t> rows(part.size / width);
  std::iota(rows.begin(), rows.end(), part.in_tensor / width);
  return rows;
}

bool ModelShare::Load(const proto::Block& block, std::span<const float> values) {
  if (!Owns(block.number())) return false;
  const bool fits = block.is_drawn()
                        ? Write(block.number(), StartingBlock(layout_, block.number(), seed_, {}))
                        : Write(block.number(), values);
  if (fits) loaded_.insert(block.number());
  return fits;
}

bool ModelShare::Write(int block, std::span<const float> values) {
  const int64_t size = layout_.BlockValues(block);
  const int64_t arrays = std::ssize(values) / size;
  if (std::ssize(values) % size != 0 || arrays < 1 || arrays > Entry::kArrays) return false;
  const std::vector<int64_t> rows = RowsOf(block);
  for (int array = 0; array < arrays; ++array)
    EntryOf(block).Write(rows, array, values.subspan(array * size, size));
  return true;
}

ModelShare::Copy ModelShare::CopyOf(int block, int moments) {
  proto::Block header;
  header.set_number(block);
  if (layout_.frozen_blocks().Contains(block)) moments = 0;
  return {header, Bytes::Own(EntryOf(block).Fetch(RowsOf(block), moments))};
}

std::optional<int64_t> ModelShare::CountValues(const proto::Exchange::Rows& rows) const {
  const auto table = tables_.find(rows.table());
  return table == tables_.end() ? std::nullopt : table->second->CountValues(rows.ids());
}

bool ModelShare::HoldRows(int worker, const proto::Exchange::Rows& rows, const Bytes& gradients) {
  constexpr size_t kMostPartsOfAPush = 1 << 16;
  std::vector<Round::Rows>& held = held_rows_[worker];
  if (CountValues(rows) != std::ssize(gradients.floats()) || held.size() == kMostPartsOfAPush)
    return false;
  held.push_back({rows.table(), {rows.ids().begin(), rows.ids().end()}, gradients});
  return true;
}

double ModelShare::DivisorOf(const Round& round) const {
  if (!layout_.tensors()[0].has_count()) return static_cast<double>(round.Samples());
  uint64_t counted = 0;
  for (const auto& [first, held] : round.held()) counted += held.counted;
  // If nothing counts, the sum is zero.
  return counted == 0 ? 1 : static_cast<double>(counted) / kCountedPerSample;
}

std::optional<Entry::NonFinite> ModelShare::KeepSum(int chunk, const Round& round,
                                                    std::map<int, double>& norms) {
  for (Entry* entry : entries_[chunk]) {
    std::map<int64_t, double> by_row;
    const int64_t before_weights = chunk == kRowsChunk ? 0 : layout_.ValuesBeforeWeights(chunk);
    if (const auto fault = entry->KeepSum(round, before_weights, by_row)) return fault;
    for (const auto& [row, norm] : by_row)
      norms[chunk == kRowsChunk ? layout_.BlockOfRow(entry->parts[0].tensor, row) : chunk] = norm;
  }
  return std::nullopt;
}

std::optional<Entry::NonFinite> ModelShare::Update(int chunk, const Round& round,
                                                   const proto::Optimizer& optimizer,
                                                   std::optional<float> scale) {
  const auto samples = static_cast<float>(round.Samples());
  const auto divisor = static_cast<float>(DivisorOf(round));
  for (Entry* entry : entries_[chunk]) {
    std::vector<Policy> policies;
    for (const Entry::Part& part : entry->parts) {
      Policy& policy = policies.emplace_back(PolicyFor(layout_.tensors()[part.tensor], optimizer));
      policy.samples = policy.kind == Policy::kOptimize ? divisor : samples;
      policy.scale = scale.value_or(1);
    }
    if (const auto fault = entry->Update(round, policies, scale.has_value())) return fault;
  }
  return std::nullopt;
}

}  // namespace lockstep
