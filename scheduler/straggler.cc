#include "scheduler/straggler.h"

namespace lockstep {

std::optional<StragglerWatch::Finding> StragglerWatch::Add(const proto::StepReport& report) {
  // Long enough that one hiccup, or the system's scheduler on a crowded host, is no finding.
  constexpr int64_t kWindowSteps = 10;
  constexpr double kWindowSeconds = 5;
  constexpr double kLongWait = 0.3;  // As a share of a step, and of the window.
  constexpr int64_t kLongWaitsNeeded = 5;

  ++steps_;
  seconds_ += report.seconds();
  if (report.lag_seconds() > kLongWait * report.seconds()) {
    ++late_[report.last_worker()].steps;
    late_[report.last_worker()].seconds += report.lag_seconds();
  }
  if (steps_ < kWindowSteps || seconds_ < kWindowSeconds) return std::nullopt;

  double all_waits = 0;
  for (const auto& [worker, late] : late_) all_waits += late.seconds;
  std::optional<Finding> finding;
  for (const auto& [worker, late] : late_) {
    if (late.steps >= kLongWaitsNeeded && late.seconds > kLongWait * seconds_ &&
        late.seconds > 0.8 * all_waits && named_.insert(worker).second) {
      finding = {worker, late.steps, steps_, late.seconds / seconds_};
    }
  }
  steps_ = 0;
  seconds_ = 0;
  late_.clear();
  return finding;
}

}  // namespace lockstep
