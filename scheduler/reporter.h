#pragma once

#include <map>
#include <optional>
#include <vector>

#include "kvstore/layout.h"
#include "proto/status.pb.h"
#include "scheduler/effects.h"

namespace lockstep {

// Turns the sums that servers and workers report into the whole job's metrics: MXNet's log lines,
// metrics.jsonl and TensorBoard's scalars.
class Reporter {
 public:
  Reporter(proto::Job job, const Layout& layout);

  // These return false, and change nothing, for a report that does not fit the plan.
  bool AddStep(const proto::Plan& plan, const proto::StepReport& report, SchedulerEffects& effects);
  bool AddValidation(const proto::Plan& plan, const proto::ValidationReport& report);

  int64_t steps_done() const { return steps_done_; }
  int slices_validated() const { return static_cast<int>(validation_.size()); }

  // In each epoch, call the first when its steps are done and the second after any validation.
  void EndTraining(const proto::Plan& plan, SchedulerEffects& effects);
  absl::Status EndEpoch(const proto::Plan& plan, SchedulerEffects& effects);

  void AddToStatus(proto::JobStatus& status) const;

 private:
  struct Tally {
    void Add(int64_t more_samples, double more_seconds, std::span<const double> more_sums);
    double Speed() const { return seconds > 0 ? static_cast<double>(samples) / seconds : 0; }
    double Loss() const { return sums[0] / static_cast<double>(samples); }

    int64_t steps = 0;
    int64_t samples = 0;
    double seconds = 0;
    std::vector<double> sums;
  };

  // The loss last, as users look for accuracy first. Empty if the tally has no samples.
  Figures Means(const Tally& tally) const;
  void LogWindow(const proto::Plan& plan, SchedulerEffects& effects);
  void WarnIfLossIsStuck(const proto::Plan& plan, SchedulerEffects& effects);

  const proto::Job job_;
  std::vector<proto::TensorSpec> metrics_;
  int64_t steps_done_ = 0;
  Tally whole_job_;
  Tally epoch_;
  Tally window_;
  Tally first_half_;  // Of epoch 0.
  double recent_speed_ = 0;
  std::optional<double> first_epoch_loss_;
  bool warned_of_loss_ = false;
  std::map<int, proto::ValidationReport> validation_;  // By slice, the order in which they add up.
};

}  // namespace lockstep
