#include "server/core.h"

#include <ranges>
#include <set>

#include "job/job.h"
#include "kvstore/compression.h"
#include "kvstore/plan.h"
#include "kvstore/tensor_socket.h"
#include "server/findings.h"
#include "server/optimizer.h"

namespace lockstep {
namespace {

using proto::Control;
using proto::Exchange;

constexpr int kMaxHeldReports = 1000;
constexpr size_t kMaxWaitingMessages = 1 << 16;  // Pulls of a chunk, or rows of one push.

}  // namespace

ServerCore::ServerCore(const proto::Setup& setup, Store store, Bytes memory)
    : job_(setup.job()),
      staleness_(Staleness(job_)),
      memory_(std::move(memory)),
      store_(std::move(store)),
      layout_(store_.layout()),
      cuts_(store_, job_.checkpoint_steps(), setup.step()) {
  for (const int id : layout_.ChunksOf(setup.place(), setup.servers_size()))
    chunks_[id].version = setup.step();
  if (!layout_.tables().empty()) chunks_[kRowsChunk].version = setup.step();
}

void ServerCore::OnControl(const Control& message, const Bytes& payload, absl::Time now,
                           ServerEffects& effects) {
  bool understood = true;
  if (const int block = message.load().number(); message.has_load()) {
    understood = open_chunks_ == 0 && store_.Owns(block) &&
                 store_.Load(block, chunks_.begin()->second.version, payload.floats());
    if (understood) effects.Tell().set_loaded(block);
  } else if (message.has_hold()) {
    const proto::Versions versions = *effects.Tell().mutable_held() = Versions(message.hold());
    cuts_.HoldAt(versions.newest());
  } else if (message.has_cut() || message.has_fetch()) {
    if (message.has_cut()) cuts_.Make(message.cut());
    understood = message.has_cut() || cuts_.Request(message.fetch());
    SendCopies(effects);
    for (const int id : std::views::keys(chunks_)) Advance(id, now, effects);
  } else {
    understood = (message.has_plan() && AcceptPlan(message.plan(), now, effects)) ||
                 (message.has_clip_scale() && ApplyScale(message.clip_scale(), now, effects));
  }
  if (!understood) ++dropped_messages_;
}

proto::Versions ServerCore::Versions(uint32_t generation) const {
  proto::Versions versions;
  versions.set_generation(generation);
  for (const Chunk& chunk : std::views::values(chunks_)) {
    versions.set_oldest(versions.has_oldest() ? std::min(versions.oldest(), chunk.version)
                                              : chunk.version);
    // No hold stops a round that is summed, since other servers may already have its scale.
    versions.set_newest(std::max(versions.newest(), chunk.version + (chunk.awaits_scale ? 1 : 0)));
  }
  return versions;
}

bool ServerCore::AcceptPlan(const proto::Plan& plan, absl::Time now, ServerEffects& effects) {
  const auto is_within = [&](const auto& entry) {
    return entry.second.version >= plan.first_step() && entry.second.version <= EndStep(plan);
  };
  if (plan.generation() <= plan_.generation() || plan.validation() || !CheckPlan(plan).ok() ||
      !std::ranges::all_of(chunks_, is_within))
    return false;
  if (open_chunks_ == 0) last_step_time_ = now;
  plan_ = plan;
  facts_.clear();
  unclaimed_rows_.clear();
  squared_norms_.clear();
  awaiting_scale_ = 0;
  open_chunks_ = 0;
  for (Chunk& chunk : std::views::values(chunks_)) {
    chunk = {.version = chunk.version, .is_open = chunk.version < EndStep(plan)};
    open_chunks_ += chunk.is_open ? 1 : 0;
  }
  FlushReports(effects);
  *effects.Tell().mutable_plan_accepted() = Versions(plan.generation());
  if (open_chunks_ == 0) *effects.Tell().mutable_plan_done() = Versions(plan.generation());
  return true;
}

void ServerCore::OnExchange(const Sender& from, const Exchange& message, const Bytes& payload,
                            absl::Time now, ServerEffects& effects) {
  if (message.generation() < plan_.generation() || failed_) return;
  // Validation has generations that only workers are told of.
  const bool is_of_plan = message.generation() == plan_.generation();
  const bool understood =
      ((message.has_pull() || message.has_row_pull()) && OnPull(from.rank, message, effects)) ||
      (is_of_plan && message.has_push() && OnPush(from, message.push(), payload, now, effects)) ||
      (is_of_plan && message.has_row_gradients() &&
       OnRowGradients(from.rank, message.row_gradients(), payload));
  if (!understood) ++dropped_messages_;
}

bool ServerCore::OnRowGradients(int worker, const Exchange::Rows& rows, const Bytes& payload) {
  const RowTable* table = store_.Table(rows.table());
  std::vector<RowGradients>& unclaimed = unclaimed_rows_[worker];
  if (table == nullptr || !table->Owns(rows.ids()) ||
      std::ssize(payload.floats()) != rows.ids_size() * table->width() ||
      unclaimed.size() == kMaxWaitingMessages)
    return false;
  unclaimed.push_back({rows.table(), 0, {rows.ids().begin(), rows.ids().end()}, payload});
  return true;
}

std::shared_ptr<const StepFacts> ServerCore::FactsOf(int64_t step) {
  if (std::ssize(facts_) > staleness_ + 2 && !facts_.contains(step)) facts_.erase(facts_.begin());
  std::shared_ptr<const StepFacts>& facts = facts_[step];
  if (facts == nullptr) facts = StepFacts::Of(plan_, step);
  return facts;
}

bool ServerCore::OnPush(const Sender& from, const Exchange::Push& push, const Bytes& payload,
                        absl::Time now, ServerEffects& effects) {
  const auto entry = chunks_.find(push.chunk());
  if (entry == chunks_.end() || push.step() < 0) return false;
  Round::Contribution contribution = {{push.first_slice(), push.level()}, {}, from.rank, now, push};
  if (push.chunk() == kRowsChunk) {
    contribution.rows = std::exchange(unclaimed_rows_[from.rank], {});
    for (RowGradients& rows : contribution.rows) rows.slice = push.first_slice();
  } else {
    const size_t bytes = layout_.ChunkBytes(push.chunk());
    contribution.values =
        push.has_shared_offset()
            ? SharedChunk(from.memory, push.shared_offset(), bytes)
            : Decode(push.encoding(), payload, layout_.ChunkRange(push.chunk()).size());
    if (contribution.values.size() != bytes) return false;
  }
  Chunk& chunk = entry->second;
  // A repeat of what has been summed is harmless.
  if (push.step() < chunk.version + (chunk.awaits_scale ? 1 : 0) ||
      (plan_.streamed() && !chunk.is_open))
    return true;
  if (!chunk.is_open || push.step() > chunk.version + staleness_ || push.step() >= EndStep(plan_))
    return false;
  Round& round = chunk.rounds.try_emplace(push.step(), FactsOf(push.step())).first->second;
  if (round.Add(push.step(), std::move(contribution)) == Round::Result::kInvalid) return false;
  Advance(push.chunk(), now, effects);
  return true;
}

void ServerCore::Advance(int id, absl::Time now, ServerEffects& effects) {
  Chunk& chunk = chunks_[id];
  while (!failed_ && !chunk.awaits_scale && chunk.rounds.contains(chunk.version) &&
         chunk.rounds.begin()->second.is_complete()) {
    if (chunk.rounds.begin()->second.Samples() <= 0) {  // Every stream has ended.
      Close(chunk, effects);
    } else if (!cuts_.Allows(id, chunk.version)) {
      return;
    } else if (job_.clip_norm() > 0) {
      SumForClipping(id, effects);
    } else {
      Publish(id, std::nullopt, now, effects);
    }
  }
}

void ServerCore::SumForClipping(int id, ServerEffects& effects) {
  Chunk& chunk = chunks_[id];
  Round& round = chunk.rounds.begin()->second;
  if (const std::optional<int> bad_tensor = store_.KeepSum(id, round, squared_norms_)) {
    Fail(id, *bad_tensor, effects);
    return;
  }
  chunk.awaits_scale = true;
  round.DropValues();
  for (const auto& [worker, pull] : chunk.pulls) {
    if (!pull.has_pull() || pull.pull().version() != chunk.version + 1) continue;
    Exchange& message = effects.to_workers.emplace_back(worker).message;
    message.set_generation(pull.generation());
    message.mutable_credit()->set_step(chunk.version);
    message.mutable_credit()->set_chunk(id);
  }
  if (++awaiting_scale_ < chunks_.size()) return;
  proto::SquaredNorms& norms = *effects.Tell().mutable_squared_norms();
  norms.set_step(chunk.version);
  const auto samples = static_cast<double>(round.Samples());
  for (const auto& [block, norm] : std::exchange(squared_norms_, {})) {
    norms.add_blocks(block);
    norms.add_norms(norm / (samples * samples));
  }
}

bool ServerCore::ApplyScale(const proto::ClipScale& clip, absl::Time now, ServerEffects& effects) {
  if (chunks_.empty() || failed_ || awaiting_scale_ < chunks_.size() ||
      clip.step() != chunks_.begin()->second.version)
    return false;
  awaiting_scale_ = 0;
  for (auto& [id, chunk] : chunks_) {
    chunk.awaits_scale = false;
    if (!failed_) Publish(id, clip.scale(), now, effects);
  }
  for (const int id : std::views::keys(chunks_)) Advance(id, now, effects);
  return true;
}

void ServerCore::Publish(int id, std::optional<float> scale, absl::Time now,
                         ServerEffects& effects) {
  Chunk& chunk = chunks_[id];
  const Round& round = chunk.rounds.begin()->second;
  const double rate = LearningRate(job_, plan_, chunk.version);
  cuts_.BeforeUpdate(id, chunk.version);
  if (const std::optional<int> bad_tensor =
          store_.Apply(id, round, OptimizerOf(job_, rate), scale)) {
    Fail(id, *bad_tensor, effects);
    return;
  }
  ++chunk.version;
  for (auto& pull : std::exchange(chunk.pulls, {})) {
    if (!Answer(id, pull.first, pull.second, effects)) chunk.pulls.push_back(std::move(pull));
  }
  if (id == 0) {
    proto::StepReport& report = *reports_.add_steps() =
        ReportOf(layout_, round, store_.Values(0, chunk.version), rate);
    report.set_seconds(absl::ToDoubleSeconds(now - std::exchange(last_step_time_, now)));
    if (reports_.steps_size() >= kMaxHeldReports || cuts_.IsHeldAt(chunk.version))
      FlushReports(effects);
  }
  chunk.rounds.erase(chunk.rounds.begin());
  SendCopies(effects);
  if (chunk.version == EndStep(plan_)) Close(chunk, effects);
}

void ServerCore::Close(Chunk& chunk, ServerEffects& effects) {
  chunk.is_open = false;
  chunk.rounds.clear();
  if (--open_chunks_ > 0) return;
  FlushReports(effects);
  *effects.Tell().mutable_plan_done() = Versions(plan_.generation());
}

void ServerCore::Fail(int id, int tensor, ServerEffects& effects) {
  failed_ = true;
  FlushReports(effects);
  *effects.Tell().mutable_failure() =
      NotFinite(layout_, id, chunks_[id].rounds.begin()->second, tensor);
}

bool ServerCore::OnPull(int worker, const Exchange& message, ServerEffects& effects) {
  if (const RowTable* table = store_.Table(message.row_pull().table());
      message.has_row_pull() && (table == nullptr || !table->Owns(message.row_pull().ids())))
    return false;
  for (auto entry = chunks_.lower_bound(message.has_pull() ? 0 : kRowsChunk);
       entry != chunks_.end(); ++entry) {
    auto& [id, chunk] = *entry;
    if (chunk.pulls.size() == kMaxWaitingMessages) return false;
    if (!Answer(id, worker, message, effects)) chunk.pulls.emplace_back(worker, message);
    if (id == kRowsChunk) break;
  }
  return true;
}

bool ServerCore::Answer(int id, int worker, const Exchange& pull, ServerEffects& effects) {
  const int64_t newest = chunks_[id].version;
  const bool is_rows = id == kRowsChunk;
  if (newest < (is_rows ? pull.row_pull().oldest() : pull.pull().oldest())) return false;
  // A step that is redone reads what it read the first time.
  const bool wants_previous =
      staleness_ == 0 && newest > 0 &&
      (is_rows ? pull.row_pull().version() : pull.pull().version()) == newest - 1;
  ServerEffects::ToWorker& send = effects.to_workers.emplace_back(worker);
  send.message.set_generation(pull.generation());
  if (is_rows) {
    send.message.mutable_row_values();
    send.payload = Bytes::Own(
        store_.Table(pull.row_pull().table())->Read(pull.row_pull().ids(), 0, wants_previous));
    return true;
  }
  Exchange::Weights& weights = *send.message.mutable_weights();
  weights.set_version(pull.pull().version());
  weights.set_actual_version(wants_previous ? newest - 1 : newest);
  weights.set_chunk(id);
  const size_t offset = store_.OffsetOf(id, weights.actual_version()) * sizeof(float);
  if (staleness_ > 0) {
    const std::span<const float> values = store_.Values(id, newest);
    send.payload = Bytes::Own(std::vector(values.begin(), values.end()));
  } else if (pull.pull().shared()) {
    weights.set_shared_offset(offset);
  } else {
    send.payload = memory_.Part(offset, layout_.ChunkBytes(id));
  }
  return true;
}

void ServerCore::SendCopies(ServerEffects& effects) {
  for (Store::Copy& copy : cuts_.TakeReady([&](int id) { return chunks_[id].version; })) {
    FlushReports(effects);
    *effects.Tell(std::move(copy.values)).mutable_fetched() = std::move(copy.block);
  }
}

void ServerCore::FlushReports(ServerEffects& effects) {
  if (!reports_.steps().empty())
    *effects.Tell().mutable_step_reports() = std::exchange(reports_, {});
}

proto::Heartbeat ServerCore::Progress(ServerEffects& effects) {
  FlushReports(effects);
  proto::Heartbeat progress;
  progress.set_activity(open_chunks_ > 0 ? proto::Heartbeat::WAITING : proto::Heartbeat::IDLE);
  progress.set_dropped_messages(dropped_messages_);
  if (chunks_.empty()) return progress;
  // Of the rounds that are furthest behind, the one that workers push last.
  const Chunk& oldest = std::ranges::min_element(chunks_, {}, [](const auto& entry) {
                          return std::pair(entry.second.version, entry.second.awaits_scale);
                        })->second;
  progress.set_step(oldest.version);
  if (!oldest.is_open) return progress;
  const auto round = oldest.rounds.find(oldest.version);
  std::set<int> workers;
  for (const int slice : round == oldest.rounds.end()
                             ? Round(FactsOf(oldest.version)).MissingSlices()
                             : round->second.MissingSlices())
    workers.insert(plan_.slice_workers(slice));
  progress.mutable_waiting_for()->Assign(workers.begin(), workers.end());
  return progress;
}

}  // namespace lockstep
