#include "tests/simulation/invariants.h"

#include "absl/hash/hash.h"
#include "protocol/plan.h"

namespace lockstep {

void Invariants::OnSchedulerEffects(const SchedulerEffects& effects) {
  for (const auto& [peer, message, payload] : effects.messages) {
    if (message.has_setup()) setup_generation_ = message.setup().generation();
    if (message.has_team()) teams_[message.team().generation()] = message.team();
    if (!message.has_plan()) continue;
    const proto::Plan& plan = message.plan();
    Require(plans_.empty() || plan.generation() >= plans_.rbegin()->first, "generations only rise");
    Require(!has_ended_, "no plan follows the job's last line");
    const auto [known, is_new] = plans_.try_emplace(plan.generation(), plan);
    Require(is_new || std::ranges::equal(known->second.slice_workers(), plan.slice_workers()),
            "all nodes get the same slices for generation ", plan.generation());
  }
  if (effects.resumes_at_epoch) last_epoch_ = *effects.resumes_at_epoch - 1;
  for (const Figures& epoch : effects.epochs) {
    Require(epoch[0].second == last_epoch_.value_or(epoch[0].second - 1) + 1,
            "each epoch is written once, in order");
    last_epoch_ = epoch[0].second;
  }
  for (const SchedulerEffects::Line& line : effects.lines) {
    Require(!has_ended_, "an error is the log's last line");
    has_ended_ = line.severity == SchedulerEffects::Severity::kError;
  }
}

void Invariants::OnWorkerSends(int rank, const proto::Exchange& message) {
  if (!message.has_push()) return;
  const proto::Exchange::Push& push = message.push();
  if (const auto team = teams_.find(message.generation()); team != teams_.end()) {
    Require(std::ranges::count(team->second.members(), rank) == 1, "worker ", rank,
            " pushes only as a member of the team");
    return;
  }
  const auto entry = plans_.find(message.generation());
  const bool is_planned = entry != plans_.end() && !entry->second.validation() &&
                          push.step() >= entry->second.first_step() &&
                          push.step() < EndStep(entry->second);
  Require(is_planned, "worker ", rank, " pushes only for steps of a training plan");
  if (!is_planned) return;
  const proto::Plan& plan = entry->second;
  const int end =
      std::min(TreeNode{push.first_slice(), push.level()}.end(), plan.slice_workers_size());
  for (int slice = push.first_slice(); slice < end; ++slice) {
    Require(plan.slice_workers(slice) == rank ||
                SlicesOfStep(plan, push.step() - plan.first_step())[slice].positions.empty(),
            "worker ", rank, " pushes only its own slices");
  }
  if (push.chunk() != 0 || staleness_ == 0) return;
  Require(push.staleness() == lags_[{message.generation(), rank, push.step()}], "worker ", rank,
          " says truly how stale its weights were");
}

void Invariants::OnServerTakes(int process, const proto::Exchange& message, int credit_rounds) {
  const proto::Exchange::Push& push = message.push();
  if (!message.has_push() || push.chunk() == kRowsChunk || credit_rounds == 0 || staleness_ > 0 ||
      plans_.empty() || message.generation() != plans_.rbegin()->first)
    return;
  Rounds& rounds = rounds_[process][push.chunk()];
  rounds.pushed = std::max(rounds.pushed, push.step());
  const auto is_open = [](const auto& chunk) {
    return chunk.second.pushed > chunk.second.finished;
  };
  Require(std::ranges::count_if(rounds_[process], is_open) <= credit_rounds,
          "a server holds no more rounds than workers have credit for");
}

void Invariants::OnServerEffects(int process, uint32_t setup_generation, const Service& service) {
  // A server that has been replaced may wake up, and sum shared memory that has since been written.
  const bool is_replaced = setup_generation < setup_generation_;
  const auto finish = [&](int chunk, int64_t step) {
    rounds_[process][chunk].finished = std::max(rounds_[process][chunk].finished, step);
  };
  for (const auto& [worker, message, payload] : service.effects.to_workers) {
    const proto::Exchange::Weights& weights = message.weights();
    if (message.has_credit()) finish(message.credit().chunk(), message.credit().step());
    if (!message.has_weights() || !teams_.empty()) continue;  // Scripts compare their own.
    int64_t& lag = lags_[{message.generation(), worker, weights.version()}];
    lag = std::max(lag, weights.version() - weights.actual_version());
    finish(weights.chunk(), weights.version() - 1);
    if (is_replaced) continue;
    CheckWeights(weights, weights.has_shared_offset()
                              ? service.memory().bytes().Part(weights.shared_offset(),
                                                              layout_.ChunkBytes(weights.chunk()))
                              : payload);
  }
  for (const auto& [message, payload] : service.effects.to_scheduler)
    Require(is_replaced || !message.has_failure(), "no server fails: ", message.failure().reason());
}

void Invariants::CheckWeights(const proto::Exchange::Weights& weights, const Bytes& values) {
  Require(weights.actual_version() >= weights.version() - staleness_,
          "no weights are staler than --max_staleness");
  if (history_ == nullptr || !layout_.IsChunk(weights.chunk())) return;
  // A step's metrics lie before the weights, and no checkpoint keeps them.
  const size_t metrics = weights.chunk() == 0 ? layout_.num_metrics() * Layout::kAlignValues : 0;
  const size_t checksum = absl::HashOf(values.view().substr(metrics * sizeof(float)));
  const auto first =
      history_->try_emplace({weights.actual_version(), weights.chunk()}, checksum).first;
  Require(first->second == checksum, "version ", weights.actual_version(), " of chunk ",
          weights.chunk(), " has the same bits in every run");
}

}  // namespace lockstep
