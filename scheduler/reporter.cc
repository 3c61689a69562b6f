#include "scheduler/reporter.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "job/job.h"
#include "scheduler/best_epoch.h"

namespace lockstep {
namespace {

using proto::Tally;

void AppendWithPrefix(std::string_view prefix, const Figures& figures, Figures& to) {
  for (const auto& [name, value] : figures) to.emplace_back(absl::StrCat(prefix, name), value);
}

double Speed(const Tally& tally) {
  return tally.seconds() > 0 ? static_cast<double>(tally.samples()) / tally.seconds() : 0;
}
double LossSum(const Tally& tally) { return tally.metrics().empty() ? 0 : tally.metrics(0).sum(); }
double LossCount(const Tally& tally) {
  return tally.metrics().empty() ? 0 : tally.metrics(0).count();
}

// A metric's name goes into JSON without escaping.
bool IsName(std::string_view name) {
  return !name.empty() && name.size() <= 100 &&
         std::ranges::all_of(name, [](char c) { return absl::ascii_isalnum(c) || c == '_'; });
}

void AddNamed(const google::protobuf::RepeatedPtrField<proto::Metric>& metrics, Tally& tally) {
  for (const proto::Metric& metric : metrics) {
    if (IsName(metric.name())) AddMetric(metric, *tally.mutable_metrics());
  }
}

}  // namespace

void Reporter::Restore(const proto::Manifest& manifest) {
  tallies_ = manifest.tallies();
  tallies_.mutable_whole_job()->set_steps(manifest.step());
  validation_.clear();
  most_steps_done_ = std::max(most_steps_done_, manifest.step());
}

template <typename Report>
void Reporter::Add(const Report& report, Tally& tally) const {
  tally.set_samples(tally.samples() + report.samples());
  for (const proto::Metric& metric : MetricsOf(layout_.tensors(), report.sums(), report.samples()))
    AddMetric(metric, *tally.mutable_metrics());
}

Figures Reporter::Means(const Tally& tally) const {
  const auto known = std::ranges::subrange(layout_.tensors().begin(),
                                           layout_.tensors().begin() + layout_.num_metrics());
  Figures means;
  for (const proto::Metric& metric : tally.metrics()) {
    if (metric.count() <= 0) continue;
    const auto spec = std::ranges::find(known, metric.name(), &proto::TensorSpec::name);
    const proto::TensorSpec& how =
        spec == known.end() ? proto::TensorSpec::default_instance() : *spec;
    means.emplace_back(metric.name(), MetricValue(how, metric.sum(), metric.count()));
  }
  std::ranges::stable_partition(means, [](const auto& mean) { return mean.first != "loss"; });
  return means;
}

bool Reporter::AddStep(int epoch, int64_t budget, const proto::StepReport& report) {
  if (report.step() != steps_done() || report.sums_size() > layout_.num_metrics() ||
      report.samples() < 0 || report.samples() > INT32_MAX ||
      context_.roster.Find(proto::WORKER, report.last_worker()) == nullptr)
    return false;
  for (Tally* tally :
       {tallies_.mutable_whole_job(), tallies_.mutable_epoch(), tallies_.mutable_window()}) {
    Add(report, *tally);
    AddNamed(report.metrics(), *tally);
    tally->set_steps(tally->steps() + 1);
    tally->set_seconds(tally->seconds() + report.seconds());
    tally->set_staleness_sum(tally->staleness_sum() + report.staleness());
    tally->set_most_staleness(std::max(tally->most_staleness(), report.staleness()));
  }
  tallies_.set_lr(report.lr());
  if (steps_done() == budget / 2) *tallies_.mutable_first_half() = tallies_.epoch();
  if (tallies_.window().steps() >= context_.job.disp_batches()) LogWindow(epoch);
  most_steps_done_ = std::max(most_steps_done_, steps_done());
  // In an asynchronous job a late push need not have held anyone up.
  if (Staleness(context_.job) == 0) WarnOfStraggler(report);
  return true;
}

void Reporter::WarnOfStraggler(const proto::StepReport& report) {
  const std::optional<StragglerWatch::Finding> finding = stragglers_.Add(report);
  if (!finding) return;
  const Member& worker = context_.roster.workers()[finding->worker];
  context_.Warn(absl::StrFormat(
      "%s is a straggler: it held up %d of the last %d steps, which took %.0f%% of the time; "
      "so far it has spent %.1f s on data and %.1f s computing",
      worker.Description(), finding->steps_last, finding->steps, 100 * finding->time_share,
      worker.progress.data_seconds(), worker.progress.compute_seconds()));
}

void Reporter::LogWindow(int epoch) {
  const Tally window = std::exchange(*tallies_.mutable_window(), {});
  recent_speed_ = Speed(window);
  std::string line = absl::StrFormat("Epoch[%d] Batch [%d-%d]\tSpeed: %.2f samples/sec", epoch,
                                     tallies_.epoch().steps() - window.steps(),
                                     tallies_.epoch().steps(), recent_speed_);
  for (const auto& [name, value] : Means(window))
    absl::StrAppendFormat(&line, "\t%s=%f", name, value);
  context_.Log(line);
  if (steps_done() > most_steps_done_)
    AppendWithPrefix("batch/", Means(window),
                     context_.effects.scalars.emplace_back(steps_done()).figures);
}

void Reporter::EndTraining(int epoch) {
  const Tally& tally = tallies_.epoch();
  for (const auto& [name, value] : Means(tally))
    context_.Log(absl::StrFormat("Epoch[%d] Train-%s=%f", epoch, name, value));
  context_.Log(absl::StrFormat("Epoch[%d] Time cost=%.3f", epoch, tally.seconds()));
  if (Staleness(context_.job) == 0 || tally.steps() == 0) return;
  context_.Log(absl::StrFormat(
      "Staleness in epoch %d: %.2f updates on average and %d at most, of %d allowed", epoch,
      static_cast<double>(tally.staleness_sum()) / static_cast<double>(tally.steps()),
      tally.most_staleness(), Staleness(context_.job)));
}

bool Reporter::AddValidation(const proto::Plan& plan, const proto::ValidationReport& report) {
  return report.slice() >= 0 && report.slice() < plan.slice_workers_size() &&
         report.samples() >= 0 && report.samples() < int64_t{1} << 48 &&
         report.sums_size() <= layout_.num_metrics() &&
         validation_.emplace(report.slice(), report).second;
}

absl::Status Reporter::EndValidation(int epoch) {
  Tally pass;
  for (const auto& [slice, report] : std::exchange(validation_, {})) Add(report, pass);
  return EndValidation(epoch, pass, /*pools=*/true);
}

absl::Status Reporter::EndValidation(int epoch, const Tally& pass, bool pools) {
  for (const auto& [name, value] : Means(pass)) {
    if (!std::isfinite(value))
      return Failure("the validation ", name, " after epoch ", epoch,
                     " is not finite; look for Inf or NaN in the validation data");
    context_.Log(absl::StrFormat("Epoch[%d] Validation-%s=%f", epoch, name, value));
  }
  Tally& all = *tallies_.mutable_validation();
  all.set_samples((pools ? all.samples() : 0) + pass.samples());
  for (proto::Metric& earlier : *all.mutable_metrics()) {
    if (pools || std::ranges::count(pass.metrics(), earlier.name(), &proto::Metric::name) == 0)
      continue;
    earlier.clear_sum();
    earlier.clear_count();
  }
  AddNamed(pass.metrics(), all);
  return absl::OkStatus();
}

void Reporter::EndEpoch(int epoch) {
  const Tally& training = tallies_.epoch();
  Figures figures = {{"lr", tallies_.lr()}, {"samples_per_second", Speed(training)}};
  AppendWithPrefix("train_", Means(training), figures);
  AppendWithPrefix("val_", Means(tallies_.validation()), figures);
  if (Staleness(context_.job) > 0) figures.emplace_back("max_staleness", training.most_staleness());
  UpdateBest(context_.job, epoch, figures, tallies_);
  if (epoch >= epochs_written_) {
    epochs_written_ = epoch + 1;
    context_.effects.scalars.push_back({steps_done(), figures});
    figures.insert(
        figures.begin(),
        {{"epoch", epoch}, {"steps", training.steps()}, {"samples", training.samples()}});
    if (tallies_.validation().samples() > 0)
      figures.emplace_back("val_samples", tallies_.validation().samples());
    context_.effects.epochs.push_back(std::move(figures));
  }
  if (LossCount(training) > 0) WarnIfLossIsStuck();
  tallies_.clear_epoch();
  tallies_.clear_window();
  tallies_.clear_validation();
}

// Compares an epoch with the first, or the two halves of a job that has only one.
void Reporter::WarnIfLossIsStuck() {
  constexpr double kSmallestMove = 0.01;
  const Tally& epoch = tallies_.epoch();
  const Tally& half = tallies_.first_half();
  std::optional<double> before;
  double after = LossSum(epoch) / LossCount(epoch);
  if (tallies_.has_first_epoch_loss()) {
    before = tallies_.first_epoch_loss();
  } else {
    tallies_.set_first_epoch_loss(after);
  }
  if (context_.job.num_epochs() == 1 && LossCount(half) > 0) {
    before = LossSum(half) / LossCount(half);
    after = (LossSum(epoch) - LossSum(half)) / (LossCount(epoch) - LossCount(half));
  }
  if (warned_of_loss_ || !before ||
      !(std::abs(after - *before) < kSmallestMove * std::abs(*before)))
    return;
  warned_of_loss_ = true;
  if (layout_.num_metrics() > 0) {
    before = MetricValue(layout_.tensors()[0], *before, 1);
    after = MetricValue(layout_.tensors()[0], after, 1);
  }
  if (std::ranges::any_of(context_.roster.workers(), [](const Member& worker) {
        return worker.ready && worker.ready->is_unscaled();
      })) {
    context_.Warn(
        absl::StrFormat("the loss has not moved (%.4g, then %.4g). The data's numbers are large; "
                        "give --standardize",
                        *before, after));
    return;
  }
  context_.Warn(absl::StrFormat(
      "the loss has not moved (%.4g, then %.4g). Likely causes: too few updates (%d so far; a "
      "smaller global batch or more epochs give more) or the learning rate (%.3g)",
      *before, after, steps_done(), tallies_.lr()));
}

void Reporter::AddToStatus(proto::JobStatus& status) const {
  status.set_step(steps_done());
  status.set_samples_per_second(recent_speed_ > 0 ? recent_speed_ : Speed(tallies_.whole_job()));
  if (steps_done() == 0 || status.total_steps() < steps_done()) return;
  status.set_seconds_left(tallies_.whole_job().seconds() / static_cast<double>(steps_done()) *
                          static_cast<double>(status.total_steps() - steps_done()));
}

}  // namespace lockstep
