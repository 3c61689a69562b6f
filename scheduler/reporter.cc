#include "scheduler/reporter.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_format.h"
#include "base/text.h"
#include "kvstore/plan.h"

namespace lockstep {
namespace {

void AppendWithPrefix(std::string_view prefix, const Figures& figures, Figures& to) {
  for (const auto& [name, value] : figures) to.emplace_back(absl::StrCat(prefix, name), value);
}

}  // namespace

void Reporter::Tally::Add(int64_t more_samples, double more_seconds,
                          std::span<const double> more_sums) {
  ++steps;
  samples += more_samples;
  seconds += more_seconds;
  sums.resize(more_sums.size());
  for (size_t i = 0; i < sums.size(); ++i) sums[i] += more_sums[i];
}

Reporter::Reporter(proto::Job job, const Layout& layout)
    : job_(std::move(job)),
      metrics_(layout.tensors().begin(), layout.tensors().begin() + layout.num_metrics()) {}

Figures Reporter::Means(const Tally& tally) const {
  Figures means;
  if (tally.samples == 0) return means;
  for (size_t i = 0; i < metrics_.size(); ++i) {
    means.emplace_back(metrics_[i].name(), MetricValue(metrics_[i], tally.sums[i], tally.samples));
  }
  std::ranges::rotate(means, means.begin() + 1);
  return means;
}

bool Reporter::AddStep(const proto::Plan& plan, const proto::StepReport& report,
                       SchedulerEffects& effects) {
  const int64_t index = steps_done_ - plan.first_step();
  if (report.step() != steps_done_ || index >= plan.budget() ||
      report.sums_size() != std::ssize(metrics_))
    return false;
  const int64_t samples = SamplesOfStep(plan, index);
  for (Tally* tally : {&whole_job_, &epoch_, &window_})
    tally->Add(samples, report.seconds(), report.sums());
  if (++steps_done_ == plan.budget() / 2) first_half_ = epoch_;
  if (window_.steps == job_.disp_batches()) LogWindow(plan, effects);
  return true;
}

void Reporter::LogWindow(const proto::Plan& plan, SchedulerEffects& effects) {
  const Tally window = std::exchange(window_, {});
  recent_speed_ = window.Speed();
  std::string line =
      absl::StrFormat("Epoch[%d] Batch [%d-%d]\tSpeed: %.2f samples/sec", plan.epoch(),
                      epoch_.steps - window.steps, epoch_.steps, window.Speed());
  for (const auto& [name, value] : Means(window))
    absl::StrAppendFormat(&line, "\t%s=%f", name, value);
  effects.Log(line);
  AppendWithPrefix("batch/", Means(window), effects.scalars.emplace_back(steps_done_).figures);
}

void Reporter::EndTraining(const proto::Plan& plan, SchedulerEffects& effects) {
  for (const auto& [name, value] : Means(epoch_))
    effects.Log(absl::StrFormat("Epoch[%d] Train-%s=%f", plan.epoch(), name, value));
  effects.Log(absl::StrFormat("Epoch[%d] Time cost=%.3f", plan.epoch(), epoch_.seconds));
}

bool Reporter::AddValidation(const proto::Plan& plan, const proto::ValidationReport& report) {
  return report.epoch() == plan.epoch() && report.slice() >= 0 &&
         report.slice() < plan.slice_workers_size() && report.samples() >= 0 &&
         report.samples() < int64_t{1} << 48 && report.sums_size() == std::ssize(metrics_) &&
         validation_.emplace(report.slice(), report).second;
}

absl::Status Reporter::EndEpoch(const proto::Plan& plan, SchedulerEffects& effects) {
  Tally validation;
  for (const auto& [slice, report] : std::exchange(validation_, {}))
    validation.Add(report.samples(), 0, report.sums());
  for (const auto& [name, value] : Means(validation)) {
    if (!std::isfinite(value)) {
      return Failure("the validation ", name, " after epoch ", plan.epoch(),
                     " is not finite; look for Inf or NaN in the validation data");
    }
    effects.Log(absl::StrFormat("Epoch[%d] Validation-%s=%f", plan.epoch(), name, value));
  }
  Figures figures = {{"lr", LearningRate(job_, plan, steps_done_ - 1)},
                     {"samples_per_second", epoch_.Speed()}};
  AppendWithPrefix("train_", Means(epoch_), figures);
  AppendWithPrefix("val_", Means(validation), figures);
  effects.scalars.push_back({steps_done_, figures});
  figures.insert(figures.begin(),
                 {{"epoch", plan.epoch()}, {"steps", epoch_.steps}, {"samples", epoch_.samples}});
  if (validation.samples > 0) figures.emplace_back("val_samples", validation.samples);
  effects.epochs.push_back(std::move(figures));
  WarnIfLossIsStuck(plan, effects);
  epoch_ = window_ = {};
  return absl::OkStatus();
}

// Compares an epoch with the first, or the two halves of a job that has only one.
void Reporter::WarnIfLossIsStuck(const proto::Plan& plan, SchedulerEffects& effects) {
  constexpr double kSmallestMove = 0.01;
  std::optional<double> before = first_epoch_loss_;
  double after = epoch_.Loss();
  if (!first_epoch_loss_) first_epoch_loss_ = after;
  if (job_.num_epochs() == 1 && first_half_.samples > 0) {
    before = first_half_.Loss();
    after = (epoch_.sums[0] - first_half_.sums[0]) /
            static_cast<double>(epoch_.samples - first_half_.samples);
  }
  if (warned_of_loss_ || !before || std::abs(after - *before) >= kSmallestMove * std::abs(*before))
    return;
  warned_of_loss_ = true;
  effects.Warn(
      absl::StrFormat("the loss has not moved (%.4g, then %.4g). Likely causes: too few updates "
                      "(%d so far; a smaller "
                      "global batch or more epochs give more) or the learning rate (%.3g)",
                      *before, after, steps_done_, LearningRate(job_, plan, steps_done_ - 1)));
}

void Reporter::AddToStatus(proto::JobStatus& status) const {
  status.set_step(steps_done_);
  status.set_samples_per_second(recent_speed_ > 0 ? recent_speed_ : whole_job_.Speed());
  if (steps_done_ == 0) return;
  status.set_seconds_left(whole_job_.seconds / static_cast<double>(steps_done_) *
                          static_cast<double>(status.total_steps() - steps_done_));
}

}  // namespace lockstep
