#include "scheduler/best_epoch.h"

#include "absl/strings/match.h"

namespace lockstep {

absl::Status CheckDecidingFigure(const proto::Job& job, const Layout& layout, bool validates) {
  const std::string& figure = job.keep_best();
  std::vector<std::string> known;
  for (const char* prefix : {"val_", "train_"}) {
    const std::vector<double> ones(layout.num_metrics(), 1);
    for (const proto::Metric& metric : MetricsOf(layout.tensors(), ones, 1))
      known.push_back(prefix + metric.name());
  }
  if (!figure.empty() && std::ranges::count(known, figure) == 0)
    return BadInput("--keep_best: the job has no figure ", Quoted(figure),
                    Suggestion(figure, known));
  if (validates || !figure.starts_with("val_")) return absl::OkStatus();
  return BadInput("the best epoch goes by ", figure, ", so it needs --val_split or --data_val");
}

void UpdateBest(const proto::Job& job, int epoch, const Figures& figures, proto::Tallies& tallies) {
  const auto figure = std::ranges::find(figures, job.keep_best(), &Figures::value_type::first);
  if (figure == figures.end()) return;
  const auto& [name, value] = *figure;
  const double best = tallies.best().value();
  if (tallies.has_best() && !(absl::StrContains(name, "accuracy") ? value > best : value < best))
    return;
  tallies.mutable_best()->set_epoch(epoch);
  tallies.mutable_best()->set_step(tallies.whole_job().steps());
  tallies.mutable_best()->set_value(value);
}

}  // namespace lockstep
