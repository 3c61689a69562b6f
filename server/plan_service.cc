#include "server/plan_service.h"

#include <ranges>
#include <set>

#include "job/job.h"
#include "protocol/half_pull.h"
#include "protocol/plan.h"
#include "server/findings.h"

namespace lockstep {
namespace {

using proto::Control;
using proto::Exchange;

constexpr int kMaxHeldReports = 1000;
constexpr size_t kMaxWaitingPulls = 1 << 16;  // Of a chunk.

}  // namespace

PlanService::PlanService(const proto::Setup& setup, Segment memory)
    : Service(setup, std::move(memory)),
      job_(setup.job()),
      staleness_(Staleness(job_)),
      cuts_(model_, NumMoments(job_), job_.checkpoint_steps(), setup.step()) {}

absl::StatusOr<std::unique_ptr<Service>> PlanService::Make(const proto::Setup& setup) {
  ASSIGN_OR_RETURN(const Layout layout, Layout::Make(setup.tensors(), setup.job().slices()));
  ASSIGN_OR_RETURN(Segment memory, Segment::Make(ModelShare::BytesNeeded(layout, setup),
                                                 SharesMemory(setup.job())));
  auto service = std::make_unique<PlanService>(setup, std::move(memory));
  RETURN_IF_ERROR(service->model_.Fill(setup, layout, service->store_));
  for (const int id : layout.ChunksOf(setup.place(), setup.servers_size()))
    service->chunks_[id].version = setup.step();
  if (!layout.tables().empty()) service->chunks_[kRowsChunk].version = setup.step();
  return service;
}

void PlanService::OnControl(const Control& message, const Bytes& payload, absl::Time now) {
  if (message.has_load() && model_.IsOutdated(message.load())) return;
  bool understood = true;
  if (message.has_load()) {
    understood = open_chunks_ == 0 && model_.Load(message.load(), payload.floats());
    half_pulls_.clear();
    if (understood) effects.Tell().set_loaded(message.load().number());
  } else if (message.has_hold()) {
    const proto::Versions versions = *effects.Tell().mutable_held() = Versions(message.hold());
    cuts_.HoldAt(versions.newest());
  } else if (message.has_cut() || message.has_fetch()) {
    if (message.has_cut()) cuts_.Make(message.cut());
    understood = message.has_cut() || cuts_.Request(message.fetch());
    SendCopies();
    for (const int id : std::views::keys(chunks_)) Advance(id, now);
  } else {
    understood = (message.has_plan() && AcceptPlan(message.plan(), now)) ||
                 (message.has_clip_scale() && ApplyScale(message.clip_scale(), now));
  }
  if (!understood) ++dropped_messages_;
}

proto::Versions PlanService::Versions(uint32_t generation) const {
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

bool PlanService::AcceptPlan(const proto::Plan& plan, absl::Time now) {
  const auto is_within = [&](const auto& entry) {
    return entry.second.version >= plan.first_step() && entry.second.version <= EndStep(plan);
  };
  if (plan.generation() <= plan_.generation() || plan.validation() || !CheckPlan(plan).ok() ||
      !std::ranges::all_of(chunks_, is_within))
    return false;
  if (open_chunks_ == 0) last_step_time_ = now;
  plan_ = plan;
  quorums_.clear();
  model_.DropRows();
  squared_norms_.clear();
  awaiting_scale_ = 0;
  open_chunks_ = 0;
  for (Chunk& chunk : std::views::values(chunks_)) {
    chunk = {.version = chunk.version, .is_open = chunk.version < EndStep(plan)};
    open_chunks_ += chunk.is_open ? 1 : 0;
  }
  FlushReports();
  *effects.Tell().mutable_plan_accepted() = Versions(plan.generation());
  if (open_chunks_ == 0) *effects.Tell().mutable_plan_done() = Versions(plan.generation());
  return true;
}

void PlanService::OnExchange(const Sender& from, const Exchange& message, const Bytes& payload,
                             absl::Time now) {
  if (message.generation() < plan_.generation() || has_failed_) return;
  // Validation has generations that only workers are told of.
  const bool is_of_plan = message.generation() == plan_.generation();
  const bool understood =
      ((message.has_pull() || message.has_row_pull()) && OnPull(from.rank, message)) ||
      (message.has_frozen_pull() && AnswerFrozen(from.rank, message)) ||
      (is_of_plan && message.has_push() && OnPush(from, message.push(), payload, now)) ||
      (is_of_plan && message.has_row_gradients() &&
       model_.HoldRows(from.rank, message.row_gradients(), payload));
  if (!understood) ++dropped_messages_;
}

std::shared_ptr<const Quorum> PlanService::QuorumOf(int64_t step) {
  if (quorums_.contains(step)) return quorums_[step];
  if (std::ssize(quorums_) > staleness_ + 2) quorums_.erase(quorums_.begin());
  Quorum quorum;
  for (const Slice& slice : SlicesOfStep(plan_, step - plan_.first_step())) {
    quorum.AddLeaf(!slice.positions.empty());
    quorum.samples += slice.positions.size();
  }
  return quorums_[step] = std::make_shared<const Quorum>(std::move(quorum));
}

bool PlanService::OnPush(const Sender& from, const Exchange::Push& push, const Bytes& payload,
                         absl::Time now) {
  const auto entry = chunks_.find(push.chunk());
  if (entry == chunks_.end() || push.step() < 0) return false;
  const TreeNode node = {push.first_slice(), push.level()};
  Round::Contribution contribution = {
      node, {}, {}, from.rank, now, push.staleness(), static_cast<uint64_t>(push.counted())};
  if (push.chunk() == kRowsChunk) {
    contribution.rows = model_.TakeRows(from.rank);
  } else {
    contribution.values = from.ValuesOf(push, payload, layout_.ChunkRange(push.chunk()).size());
    if (contribution.values.size() != layout_.ChunkBytes(push.chunk())) return false;
  }
  Chunk& chunk = entry->second;
  // A repeat of what has been summed is harmless.
  if (push.step() < chunk.version + (chunk.awaits_scale ? 1 : 0)) return true;
  if (!chunk.is_open || push.step() > chunk.version + staleness_ || push.step() >= EndStep(plan_))
    return false;
  const std::shared_ptr<const Quorum> quorum = QuorumOf(push.step());
  if (!node.IsValid(quorum->num_leaves()) || quorum->AwaitedIn(node) == 0) return false;
  chunk.rounds.try_emplace(push.step(), quorum).first->second.Add(std::move(contribution));
  Advance(push.chunk(), now);
  return true;
}

void PlanService::Advance(int id, absl::Time now) {
  Chunk& chunk = chunks_[id];
  while (!has_failed_ && !chunk.awaits_scale && chunk.rounds.contains(chunk.version) &&
         chunk.rounds.begin()->second.is_complete()) {
    if (!cuts_.Allows(id, chunk.version)) return;
    if (job_.clip_norm() > 0) {
      SumForClipping(id);
    } else {
      Publish(id, std::nullopt, now);
    }
  }
}

void PlanService::GiveCredit(int id) {
  const Chunk& chunk = chunks_[id];
  for (const auto& [worker, pull] : chunk.pulls) {
    if (!pull.has_pull() || pull.pull().version() != chunk.version + 1) continue;
    Exchange& message = effects.to_workers.emplace_back(worker).message;
    message.set_generation(pull.generation());
    message.mutable_credit()->set_step(chunk.version);
    message.mutable_credit()->set_chunk(id);
  }
}

void PlanService::SumForClipping(int id) {
  Chunk& chunk = chunks_[id];
  Round& round = chunk.rounds.begin()->second;
  if (const auto fault = model_.KeepSum(id, round, squared_norms_)) {
    FailOn(*fault, chunk.version);
    return;
  }
  chunk.awaits_scale = true;
  round.DropValues();
  GiveCredit(id);
  if (++awaiting_scale_ < chunks_.size()) return;
  proto::SquaredNorms& norms = *effects.Tell().mutable_squared_norms();
  norms.set_step(chunk.version);
  const double divisor = model_.DivisorOf(round);
  for (const auto& [block, norm] : std::exchange(squared_norms_, {})) {
    norms.add_blocks(block);
    norms.add_norms(norm / (divisor * divisor));
  }
}

bool PlanService::ApplyScale(const proto::ClipScale& clip, absl::Time now) {
  if (chunks_.empty() || has_failed_ || awaiting_scale_ < chunks_.size() ||
      clip.step() != chunks_.begin()->second.version)
    return false;
  awaiting_scale_ = 0;
  for (auto& [id, chunk] : chunks_) {
    chunk.awaits_scale = false;
    if (!has_failed_) Publish(id, clip.scale(), now);
  }
  for (const int id : std::views::keys(chunks_)) Advance(id, now);
  return true;
}

void PlanService::Publish(int id, std::optional<float> scale, absl::Time now) {
  Chunk& chunk = chunks_[id];
  const Round& round = chunk.rounds.begin()->second;
  const double rate = LearningRate(job_, plan_, chunk.version);
  cuts_.BeforeUpdate(id, chunk.version);
  if (const auto fault = model_.Update(id, round, OptimizerOf(job_, rate), scale)) {
    FailOn(*fault, chunk.version);
    return;
  }
  ++chunk.version;
  for (auto& pull : std::exchange(chunk.pulls, {})) {
    if (!Answer(id, pull.first, pull.second)) chunk.pulls.push_back(std::move(pull));
  }
  if (id == 0) {
    const Bytes sums = model_.EntryOf(0).Read({}, 0, /*previous=*/false);
    proto::StepReport& report = *reports_.add_steps() =
        ReportOf(layout_, chunk.version - 1, round, sums.floats(), rate);
    report.set_seconds(absl::ToDoubleSeconds(now - std::exchange(last_step_time_, now)));
    if (reports_.steps_size() >= kMaxHeldReports || cuts_.IsHeldAt(chunk.version)) FlushReports();
  }
  chunk.rounds.erase(chunk.rounds.begin());
  SendCopies();
  if (chunk.version == EndStep(plan_)) Close(chunk);
}

void PlanService::Close(Chunk& chunk) {
  chunk.is_open = false;
  chunk.rounds.clear();
  if (--open_chunks_ > 0) return;
  FlushReports();
  *effects.Tell().mutable_plan_done() = Versions(plan_.generation());
}

void PlanService::FailOn(const Entry::NonFinite& fault, int64_t step) {
  FlushReports();
  Fail(NonFiniteText(layout_, step, fault));
}

bool PlanService::OnPull(int worker, const Exchange& message) {
  if (message.has_row_pull() && !model_.CountValues(message.row_pull())) return false;
  for (auto entry = chunks_.lower_bound(message.has_pull() ? 0 : kRowsChunk);
       entry != chunks_.end(); ++entry) {
    auto& [id, chunk] = *entry;
    if (chunk.pulls.size() == kMaxWaitingPulls) return false;
    if (!Answer(id, worker, message)) chunk.pulls.emplace_back(worker, message);
    if (id == kRowsChunk) break;
  }
  return true;
}

bool PlanService::Answer(int id, int worker, const Exchange& pull) {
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
    const Exchange::Rows& rows = pull.row_pull();
    send.payload = model_.tables().at(rows.table())->Read(rows.ids(), 0, wants_previous);
    return true;
  }
  Exchange::Weights& weights = *send.message.mutable_weights();
  weights.set_version(pull.pull().version());
  weights.set_actual_version(wants_previous ? newest - 1 : newest);
  weights.set_chunk(id);
  send.payload =
      store_.Deliver(model_.EntryOf(id).Read({}, 0, wants_previous), pull.pull().shared(), weights);
  if (job_.dtype() != "bfloat16" || send.payload.empty()) return true;
  auto& [version, halves] = half_pulls_[id];
  if (halves.empty() || version != weights.actual_version())
    halves = HalfPullOf(layout_, id, send.payload.floats());
  version = weights.actual_version();
  send.payload = halves;
  return true;
}

bool PlanService::AnswerFrozen(int worker, const Exchange& pull) {
  const int block = pull.frozen_pull();
  if (!layout_.frozen_blocks().Contains(block) || !model_.Owns(block)) return false;
  ServerEffects::ToWorker& send = effects.to_workers.emplace_back(worker);
  send.message.set_generation(pull.generation());
  send.message.mutable_row_values();
  send.payload = model_.EntryOf(block).Read({}, 0, /*previous=*/false);
  return true;
}

void PlanService::SendCopies() {
  for (ModelShare::Copy& copy : cuts_.TakeReady([&](int id) { return chunks_[id].version; })) {
    FlushReports();
    *effects.Tell(std::move(copy.values)).mutable_fetched() = std::move(copy.block);
  }
}

void PlanService::FlushReports() {
  if (!reports_.steps().empty())
    *effects.Tell().mutable_step_reports() = std::exchange(reports_, {});
}

proto::Heartbeat PlanService::Progress() {
  FlushReports();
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
                             ? Round(QuorumOf(oldest.version)).MissingLeaves()
                             : round->second.MissingLeaves())
    workers.insert(plan_.slice_workers(slice));
  progress.mutable_waiting_for()->Assign(workers.begin(), workers.end());
  return progress;
}

}  // namespace lockstep
