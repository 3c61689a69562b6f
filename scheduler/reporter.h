#pragma once

#include <map>

#include "protocol/layout.h"
#include "scheduler/context.h"
#include "scheduler/straggler.h"

namespace lockstep {

// Turns the sums that servers and workers report into the whole job's metrics: MXNet's log lines,
// metrics.jsonl and TensorBoard's scalars. What a rollback replays is written only once.
class Reporter {
 public:
  // Both must outlive it.
  Reporter(Context& context, const Layout& layout) : context_(context), layout_(layout) {}

  const proto::Tallies& tallies() const { return tallies_; }
  void Restore(const proto::Manifest& manifest);
  void NoteBestWritten(const proto::Best& best) { *tallies_.mutable_best() = best; }
  int64_t steps_done() const { return tallies_.whole_job().steps(); }
  int64_t most_steps_done() const { return most_steps_done_; }

  // These return false, and change nothing, for a report that does not fit the plan.
  bool AddStep(int epoch, int64_t budget, const proto::StepReport& report);
  bool AddValidation(const proto::Plan& plan, const proto::ValidationReport& report);
  bool IsValidated(int slice) const { return validation_.contains(slice); }
  int slices_validated() const { return static_cast<int>(validation_.size()); }

  // Call one of the first two after each pass, and the last after an epoch's last pass.
  void EndTraining(int epoch);
  absl::Status EndValidation(int epoch);
  // For a pass that was not reported by slice. Unless it `pools`, its metrics replace earlier ones.
  absl::Status EndValidation(int epoch, const proto::Tally& pass, bool pools);
  void EndEpoch(int epoch);

  // `status` has its total steps.
  void AddToStatus(proto::JobStatus& status) const;

  void Serialize(Snapshot& snapshot) {
    snapshot(tallies_, validation_, stragglers_, recent_speed_, warned_of_loss_, most_steps_done_,
             epochs_written_);
  }

 private:
  template <typename Report>
  void Add(const Report& report, proto::Tally& tally) const;
  // The loss last, as users look for accuracy first.
  Figures Means(const proto::Tally& tally) const;
  void LogWindow(int epoch);
  void WarnIfLossIsStuck();
  void WarnOfStraggler(const proto::StepReport& report);

  Context& context_;
  const Layout& layout_;
  proto::Tallies tallies_;
  std::map<int, proto::ValidationReport> validation_;  // By slice, the order in which they add up.
  StragglerWatch stragglers_;
  double recent_speed_ = 0;
  bool warned_of_loss_ = false;
  int64_t most_steps_done_ = 0;
  int epochs_written_ = 0;
};

}  // namespace lockstep
