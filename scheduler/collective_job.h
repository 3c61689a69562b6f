#pragma once

#include <memory>

#include "scheduler/programs.h"

namespace lockstep {

// The scheduler's part in a job on torch.distributed's back end: it introduces the nodes, and fails
// the ranks when a call can never be complete.
class CollectiveJob : public JobKind {
 public:
  // Every node is ready, or has left. The references must outlive the job.
  static absl::StatusOr<std::unique_ptr<JobKind>> Start(Context& context, Programs& programs);
  CollectiveJob(Context& context, Programs& programs) : context_(context), programs_(programs) {}

  bool may_have_ranks() const override { return true; }
  bool has_own_deadlines() const override { return true; }
  bool can_restart_nodes() const override { return programs_.MayRestartRanks(); }
  std::string_view WhyNoneMayJoin() const override {
    return "a torch.distributed program takes no further workers";
  }
  absl::StatusOr<bool> OnMessage(const Member& from, const proto::Control& message,
                                 const Bytes& payload) override;
  void OnGone(const Member& node, std::optional<std::string> account) override;
  absl::Status Advance() override;
  void AddToStatus(proto::JobStatus& status) const override;
  void Serialize(Snapshot& snapshot) override { snapshot(setup_); }

 private:
  void OnSetUp(const Member& node);

  Context& context_;
  Programs& programs_;
  proto::Setup setup_;
};

}  // namespace lockstep
