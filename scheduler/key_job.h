#pragma once

#include <map>
#include <memory>

#include "scheduler/job_kind.h"

namespace lockstep {

// The scheduler's small part in a job whose programs push and pull keys as they like: it introduces
// the nodes, and ends the job when the workers have left or wait for one another.
class KeyJob : public JobKind {
 public:
  // Every node is ready, and `first` has opened a kvstore. `context` must outlive the job.
  static absl::StatusOr<std::unique_ptr<JobKind>> Start(Context& context, const Member& first);
  explicit KeyJob(Context& context) : context_(context) {}

  bool can_restart_nodes() const override { return false; }
  std::string_view WhyNoneMayJoin() const override {
    return "a job that pushes and pulls keys takes no further workers";
  }
  absl::StatusOr<bool> OnMessage(const Member& from, const proto::Control& message,
                                 const Bytes& payload) override;
  void OnGone(const Member& node, std::optional<std::string> account) override;
  absl::Status Advance() override;
  void AddToStatus(proto::JobStatus& status) const override;
  void Serialize(Snapshot& snapshot) override { snapshot(setup_, stalls_); }

 private:
  Context& context_;
  proto::Setup setup_;
  std::map<int, proto::Stall> stalls_;  // Each server's latest.
};

}  // namespace lockstep
