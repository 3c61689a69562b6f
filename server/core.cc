#include "server/core.h"

#include <algorithm>
#include <cmath>
#include <ranges>
#include <set>

#include "kvstore/plan.h"

namespace lockstep {
namespace {

using proto::Control;
using proto::Exchange;

constexpr int kMaxHeldReports = 1000;

Control& ToScheduler(ServerCore::Effects& effects) {
  return effects.to_scheduler.emplace_back().message;
}

// Notes who completed the round, and how long after the median worker.
void NoteLastWorker(const Round& round, proto::StepReport& report) {
  std::map<int, absl::Time> done;
  for (const auto& [first, held] : round.held())
    done[held.worker] = std::max(done[held.worker], held.arrival);
  std::vector<std::pair<absl::Time, int>> order;
  for (const auto& [worker, time] : done) order.emplace_back(time, worker);
  std::ranges::sort(order);
  report.set_last_worker(order.back().second);
  report.set_lag_seconds(
      absl::ToDoubleSeconds(order.back().first - order[(order.size() - 1) / 2].first));
}

}  // namespace

ServerCore::ServerCore(const proto::Setup& setup, Layout layout, int rank, std::span<float> weights,
                       Bytes memory)
    : layout_(std::move(layout)),
      num_workers_(setup.worker_incarnations_size()),
      clips_norm_(setup.job().clip_norm() > 0),
      memory_(std::move(memory)),
      store_(setup.job(), layout_, setup.servers_size(), weights) {
  for (const int id : layout_.ChunksOf(rank, setup.servers_size())) chunks_[id];
}

void ServerCore::OnControl(const Control& message, const Bytes& payload, absl::Time now,
                           Effects& effects) {
  const bool understood =
      (message.has_plan() && AcceptPlan(message.plan(), now, effects)) ||
      (message.has_load_chunk() && Load(message.load_chunk(), payload, effects)) ||
      (message.has_fetch_chunk() && Fetch(message.fetch_chunk(), effects)) ||
      (message.has_clip_scale() && ApplyScale(message.clip_scale(), now, effects));
  if (!understood) ++dropped_messages_;
}

bool ServerCore::AcceptPlan(const proto::Plan& plan, absl::Time now, Effects& effects) {
  if (chunks_.empty() || open_rounds_ > 0 || !CheckPlan(plan, num_workers_).ok() ||
      chunks_.begin()->second.version != plan.first_step()) {
    return false;
  }
  plan_ = plan;
  newest_facts_ = nullptr;
  last_step_time_ = now;
  for (auto& [id, chunk] : chunks_) OpenRound(chunk);
  ToScheduler(effects).set_epoch_accepted(plan.epoch());
  return true;
}

bool ServerCore::Load(int id, const Bytes& values, Effects& effects) {
  if (open_rounds_ > 0 || !chunks_.contains(id) || values.size() != layout_.ChunkBytes(id))
    return false;
  std::ranges::copy(values.floats(), store_.Values(id, chunks_[id].version).begin());
  ToScheduler(effects).set_chunk_loaded(id);
  return true;
}

bool ServerCore::Fetch(int id, Effects& effects) {
  if (!chunks_.contains(id)) return false;
  ToScheduler(effects).set_chunk_fetched(id);
  effects.to_scheduler.back().payload = memory_.Part(
      store_.OffsetOf(id, chunks_[id].version) * sizeof(float), layout_.ChunkBytes(id));
  return true;
}

void ServerCore::OpenRound(Chunk& chunk) {
  if (chunk.version >= plan_.first_step() + plan_.budget()) return;
  if (newest_facts_ == nullptr || newest_facts_->step != chunk.version)
    newest_facts_ = StepFacts::Of(plan_, chunk.version);
  chunk.round.emplace(newest_facts_);
  ++open_rounds_;
}

void ServerCore::OnPush(int worker, const Exchange::Push& push, Bytes values, absl::Time now,
                        Effects& effects) {
  const auto entry = chunks_.find(push.chunk());
  if (entry == chunks_.end() || values.size() != layout_.ChunkBytes(push.chunk())) {
    ++dropped_messages_;
    return;
  }
  Chunk& chunk = entry->second;
  // A repeat of what has been summed is harmless.
  if (failed_ || (push.step() >= 0 && push.step() < chunk.version) ||
      (chunk.awaits_scale && push.step() == chunk.version))
    return;
  const Round::Result result =
      chunk.round
          ? chunk.round->Add(push.step(),
                             {{push.first_slice(), push.level()}, std::move(values), worker, now})
          : Round::Result::kInvalid;
  if (result == Round::Result::kInvalid || result == Round::Result::kStale) ++dropped_messages_;
  if (result == Round::Result::kComplete) CompleteRound(push.chunk(), now, effects);
}

void ServerCore::CompleteRound(int id, absl::Time now, Effects& effects) {
  const Round& round = *chunks_[id].round;
  if (id == 0) NoteLastWorker(round, next_report_);
  const std::optional<int> bad_tensor = clips_norm_
                                            ? store_.KeepSum(id, round.terms())
                                            : store_.Apply(id, round.terms(), plan_, round.facts());
  if (bad_tensor) {
    FailOnTensor(id, *bad_tensor, effects);
  } else if (clips_norm_) {
    SumForClipping(id, effects);
  } else {
    Publish(id, now, effects);
  }
}

void ServerCore::SumForClipping(int id, Effects& effects) {
  Chunk& chunk = chunks_[id];
  const auto samples = static_cast<double>(chunk.round->facts().samples);
  chunk.squared_norm = store_.SquaredNormOfKeptSum(id) / (samples * samples);
  chunk.awaits_scale = true;
  chunk.round.emplace(StepFacts::Of(plan_, chunk.version));  // Lets go of the contributions.
  for (const auto& [worker, pull] : chunk.pulls) {
    if (pull.shared() || pull.version() != chunk.version + 1) continue;
    Exchange::Credit& credit = *effects.to_workers.emplace_back(worker).message.mutable_credit();
    credit.set_step(chunk.version);
    credit.set_chunk(id);
  }
  if (++awaiting_scale_ < chunks_.size()) return;
  proto::SquaredNorms& norms = *ToScheduler(effects).mutable_squared_norms();
  norms.set_step(chunk.version);
  for (const Chunk& summed : std::views::values(chunks_)) norms.add_norms(summed.squared_norm);
}

bool ServerCore::ApplyScale(const proto::ClipScale& clip, absl::Time now, Effects& effects) {
  if (chunks_.empty() || awaiting_scale_ < chunks_.size() ||
      clip.step() != chunks_.begin()->second.version)
    return false;
  awaiting_scale_ = 0;
  for (auto& [id, chunk] : chunks_) {
    if (const auto bad_tensor =
            store_.Apply(id, store_.KeptSum(id), plan_, chunk.round->facts(), clip.scale())) {
      FailOnTensor(id, *bad_tensor, effects);
      break;
    }
    chunk.awaits_scale = false;
    Publish(id, now, effects);
  }
  return true;
}

void ServerCore::Publish(int id, absl::Time now, Effects& effects) {
  Chunk& chunk = chunks_[id];
  const int64_t step = chunk.version++;
  std::erase_if(chunk.pulls, [&](const auto& entry) {
    const auto& [worker, pull] = entry;
    if (pull.version() == chunk.version) SendWeights(id, worker, pull, effects);
    return pull.version() == chunk.version;
  });
  if (id == 0) {
    next_report_.set_step(step);
    next_report_.set_seconds(absl::ToDoubleSeconds(now - std::exchange(last_step_time_, now)));
    for (int metric = 0; metric < layout_.num_metrics(); ++metric) {
      next_report_.add_sums(store_.Values(0, chunk.version)[layout_.TensorRange(metric).begin]);
    }
    *reports_.add_steps() = std::exchange(next_report_, {});
  }
  chunk.round.reset();
  --open_rounds_;
  OpenRound(chunk);
  if (open_rounds_ == 0 || reports_.steps_size() >= kMaxHeldReports) FlushReports(effects);
  if (open_rounds_ == 0) ToScheduler(effects).set_epoch_done(plan_.epoch());
}

void ServerCore::OnPull(int worker, const Exchange::Pull& pull, Effects& effects) {
  for (auto& [id, chunk] : chunks_) {
    if (pull.version() > chunk.version) {
      chunk.pulls[worker] = pull;
    } else if (pull.version() >= std::max<int64_t>(0, chunk.version - 1)) {
      SendWeights(id, worker, pull, effects);
    } else {
      ++dropped_messages_;
      return;
    }
  }
}

void ServerCore::SendWeights(int id, int worker, const Exchange::Pull& pull,
                             Effects& effects) const {
  Effects::ToWorker& send = effects.to_workers.emplace_back(worker);
  Exchange::Weights& weights = *send.message.mutable_weights();
  weights.set_version(pull.version());
  weights.set_chunk(id);
  const size_t offset = store_.OffsetOf(id, pull.version()) * sizeof(float);
  if (pull.shared()) {
    weights.set_shared_offset(offset);
  } else {
    send.payload = memory_.Part(offset, layout_.ChunkBytes(id));
  }
}

void ServerCore::FailOnTensor(int id, int tensor, Effects& effects) {
  const Round& round = *chunks_[id].round;
  const proto::TensorSpec& spec = layout_.tensors()[tensor];
  const std::vector<Layout::Part> parts = layout_.PartsOf(id);
  const Layout::Part part = *std::ranges::find(parts, tensor, &Layout::Part::tensor);
  std::string cause = absl::StrCat("the update made ", spec.name(), " overflow");
  for (const Round::Contribution& held : std::views::values(round.held())) {
    if (std::ranges::all_of(held.values.floats().subspan(part.in_chunk, part.size),
                            [](float v) { return std::isfinite(v); }))
      continue;
    cause = absl::StrCat("worker ", held.worker, " computed a ",
                         spec.kind() == proto::TensorSpec::WEIGHT ? "gradient of " : "",
                         spec.name(), " that is not finite");
    break;
  }
  failed_ = true;
  FlushReports(effects);
  proto::Outcome& failure = *ToScheduler(effects).mutable_failure();
  failure.set_exit_status(kExitFailed);
  failure.set_reason(absl::StrCat("in step ", round.facts().step, ", ", cause,
                                  "; lower --lr, or look for Inf or NaN in the data"));
}

void ServerCore::FlushReports(Effects& effects) {
  if (!reports_.steps().empty())
    *ToScheduler(effects).mutable_step_reports() = std::exchange(reports_, {});
}

proto::Heartbeat ServerCore::Progress() const {
  proto::Heartbeat progress;
  progress.set_activity(open_rounds_ > 0 ? proto::Heartbeat::WAITING : proto::Heartbeat::IDLE);
  progress.set_dropped_messages(dropped_messages_);
  if (chunks_.empty()) return progress;
  // Of the rounds that are furthest behind, the one that workers push last.
  const Chunk& oldest = std::ranges::min_element(chunks_, {}, [](const auto& entry) {
                          return std::pair(entry.second.version, entry.second.awaits_scale);
                        })->second;
  progress.set_step(oldest.version);
  if (oldest.round && !oldest.awaits_scale) {
    std::set<int> workers;
    for (const int slice : oldest.round->MissingSlices())
      workers.insert(plan_.slice_workers(slice));
    progress.mutable_waiting_for()->Assign(workers.begin(), workers.end());
  }
  return progress;
}

}  // namespace lockstep
