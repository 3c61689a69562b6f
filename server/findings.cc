#include "server/findings.h"

#include <algorithm>
#include <cmath>
#include <ranges>

#include "base/status.h"

namespace lockstep {
namespace {

bool IsFinite(std::span<const float> values) {
  return std::ranges::all_of(values, [](float value) { return std::isfinite(value); });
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

proto::StepReport ReportOf(const Layout& layout, const Round& round, std::span<const float> values,
                           double usual_rate) {
  proto::StepReport report;
  NoteLastWorker(round, report);
  report.set_step(round.facts().step);
  report.set_samples(round.Samples());
  const proto::Exchange::Push& first = round.held().begin()->second.push;
  report.set_lr(first.optimizers().empty() ? usual_rate : first.optimizers(0).lr());
  for (int metric = 0; metric < layout.num_metrics(); ++metric)
    report.add_sums(values[layout.TensorRange(metric).begin]);
  for (const Round::Contribution& held : std::views::values(round.held())) {
    report.set_staleness(std::max(report.staleness(), held.push.staleness()));
    for (const proto::Metric& metric : held.push.metrics())
      AddMetric(metric, *report.mutable_metrics());
  }
  return report;
}

proto::Outcome NotFinite(const Layout& layout, int chunk, const Round& round, int tensor) {
  const proto::TensorSpec& spec = layout.tensors()[tensor];
  const auto is_culprit = [&](const Round::Contribution& held) {
    if (chunk == kRowsChunk)
      return std::ranges::any_of(held.rows, [&](const RowGradients& rows) {
        return rows.table == tensor && !IsFinite(rows.values.floats());
      });
    const std::vector<Layout::Part> parts = layout.PartsOf(chunk);
    const Layout::Part part = *std::ranges::find(parts, tensor, &Layout::Part::tensor);
    return !held.values.empty() &&
           !IsFinite(held.values.floats().subspan(part.in_chunk, part.size));
  };
  const auto held = std::views::values(round.held());
  const auto culprit = std::ranges::find_if(held, is_culprit);
  const std::string cause =
      culprit == held.end()
          ? absl::StrCat("the update made ", spec.name(), " overflow")
          : absl::StrCat("worker ", (*culprit).worker, " computed a ",
                         spec.kind() >= proto::TensorSpec::WEIGHT ? "gradient of " : "",
                         spec.name(), " that is not finite");
  proto::Outcome failure;
  failure.set_exit_status(kExitFailed);
  failure.set_reason(absl::StrCat("in step ", round.facts().step, ", ", cause,
                                  "; lower --lr, or look for Inf or NaN in the data"));
  return failure;
}

}  // namespace lockstep
