#include "server/store.h"

#include <cmath>

#include "kvstore/plan.h"

namespace lockstep {
namespace {

using proto::Job;
using proto::TensorSpec;

bool IsAdam(const Job& job) {
  return job.optimizer() == Job::adam || job.optimizer() == Job::adamw;
}

Range Padded(const Layout::Part& part) {
  return {part.in_chunk, part.in_chunk + RoundUp(part.size, Layout::kAlignValues)};
}

}  // namespace

int64_t Store::ValuesNeeded(const Layout& layout, int rank, int num_servers) {
  return 2 * std::ssize(layout.ChunksOf(rank, num_servers)) * layout.chunk_values();
}

Store::Store(const Job& job, const Layout& layout, int num_servers, std::span<float> weights)
    : job_(job),
      layout_(layout),
      num_servers_(num_servers),
      weights_(weights),
      first_moment_(IsAdam(job) || job.mom() != 0 ? weights.size() / 2 : 0),
      second_moment_(IsAdam(job) ? weights.size() / 2 : 0),
      sums_(job.clip_norm() > 0 ? weights.size() / 2 : 0) {}

int64_t Store::OffsetOf(int chunk, int64_t version) const {
  return 2 * StateOffset(chunk) + version % 2 * layout_.chunk_values();
}

std::span<float> Store::Values(int chunk, int64_t version) const {
  return weights_.subspan(OffsetOf(chunk, version), layout_.ChunkRange(chunk).size());
}

UpdateRule Store::OptimizerRule(const proto::Plan& plan, int64_t step) const {
  const double rate = LearningRate(job_, plan, step);
  const auto f = [](double value) { return static_cast<float>(value); };
  if (!IsAdam(job_)) {
    return {.kind = UpdateRule::kSgd,
            .momentum = f(job_.mom()),
            .clip = f(job_.clip_gradient()),
            .decay = f(job_.wd()),
            .rate = f(rate),
            .nesterov = job_.optimizer() == Job::nag};
  }
  const bool decoupled = job_.optimizer() == Job::adamw;
  const auto updates = static_cast<double>(step + 1);
  return {.kind = UpdateRule::kAdam,
          .clip = f(job_.clip_gradient()),
          .decay = f(decoupled ? 0 : job_.wd()),
          .rate = f(rate / (1 - std::pow(job_.beta1(), updates))),
          .one_minus_beta1 = f(1 - job_.beta1()),
          .beta2 = f(job_.beta2()),
          .one_minus_beta2 = f(1 - job_.beta2()),
          .root_of_correction = f(std::sqrt(1 - std::pow(job_.beta2(), updates))),
          .epsilon = f(job_.epsilon()),
          .shrink = f(decoupled ? 1 - rate * job_.wd() : 1)};
}

std::optional<int> Store::Apply(int chunk, const Terms& terms, const proto::Plan& plan,
                                const StepFacts& facts, float scale) {
  const auto state = [&](std::vector<float>& all) {
    return all.empty() ? nullptr : &all[StateOffset(chunk)];
  };
  const UpdateArrays arrays = {Values(chunk, facts.step).data(),
                               Values(chunk, facts.step + 1).data(), state(first_moment_),
                               state(second_moment_)};
  const UpdateRule optimizer = OptimizerRule(plan, facts.step);
  for (const Layout::Part& part : layout_.PartsOf(chunk)) {
    const TensorSpec& tensor = layout_.tensors()[part.tensor];
    UpdateRule rule;
    if (tensor.kind() == TensorSpec::WEIGHT) rule = optimizer;
    if (tensor.kind() == TensorSpec::STATISTIC)
      rule = {.kind = UpdateRule::kMovingAverage, .momentum = tensor.momentum()};
    rule.samples = static_cast<float>(facts.samples);
    rule.scale = scale;
    if (!SumAndUpdate(terms, rule, arrays, Padded(part))) return part.tensor;
  }
  return std::nullopt;
}

std::optional<int> Store::KeepSum(int chunk, const Terms& terms) {
  for (const Layout::Part& part : layout_.PartsOf(chunk)) {
    if (!SumAndUpdate(terms, {}, {.after = &sums_[StateOffset(chunk)]}, Padded(part)))
      return part.tensor;
  }
  return std::nullopt;
}

Terms Store::KeptSum(int chunk) const { return {{&sums_[StateOffset(chunk)]}, {0}}; }

double Store::SquaredNormOfKeptSum(int chunk) const {
  double total = 0;
  for (const Layout::Part& part : layout_.PartsOf(chunk)) {
    if (layout_.tensors()[part.tensor].kind() != TensorSpec::WEIGHT) continue;
    for (const double value :
         std::span(sums_).subspan(StateOffset(chunk) + part.in_chunk, part.size)) {
      total += value * value;
    }
  }
  return total;
}

}  // namespace lockstep
