#pragma once

#include "scheduler/checkpointer.h"
#include "scheduler/job_kind.h"
#include "scheduler/pass.h"

namespace lockstep {

// A job of native workers. It has the servers loaded, runs one pass after another, and saves the
// model. If it loses a server, it goes back to the last checkpoint.
//
// A pass begins only when the one before is over, which pins the weights that validation sees.
class Training : public JobKind {
 public:
  // The references must outlive it. `origin` is what the job starts from, and `notes` end the log's
  // opening.
  Training(Context& context, const Workload& workload, const Checkpoint& origin,
           std::vector<std::string> notes);

  bool can_recover() const override { return servers_.has_been_ready(); }
  absl::Status CheckWorker(const Member& worker) const override {
    return workload_.CheckWorker(context_.job, worker);
  }
  absl::StatusOr<bool> OnMessage(const Member& from, const proto::Control& message,
                                 const Bytes& payload) override;
  void OnGone(const Member& node, std::optional<std::string> account) override;
  absl::Status OnDisk(const DiskResult& result) override;
  absl::Status Advance() override;
  void RepeatLostWork() override;
  void OnEnd() override { incidents_.Flush(); }
  void AddToStatus(proto::JobStatus& status) const override;
  void Serialize(Snapshot& snapshot) override;

 private:
  bool OnServerMessage(const Member& server, const proto::Control& message, const Bytes& payload);
  bool OnWorkerMessage(const Member& worker, const proto::Control& message);
  absl::Status AdvanceServers();
  void BeginWhatIsNext();
  bool IsOver() const;
  void LogBest(bool lacks_file);
  Pass::Parts PartsOfPass() {
    return {context_, servers_, passes_, assigner_, reporter_, incidents_};
  }
  proto::Manifest Describe() const;

  Context& context_;
  const Workload& workload_;
  const NativePasses passes_{context_, workload_};
  std::vector<std::string> notes_;
  ServerGroup servers_;
  Assigner assigner_{context_, servers_};
  Reporter reporter_{context_, workload_.layout};
  Incidents incidents_{context_};
  Checkpointer checkpointer_{context_, workload_, servers_, [this] { return Describe(); }};

  proto::Cursor cursor_;
  std::optional<Pass> pass_;
  int64_t budget_ = 0;      // Of the latest training pass.
  bool is_saving_ = false;  // All passes are over.
  bool owes_best_ = false;  // The next pass waits until best.safetensors has these weights.
};

}  // namespace lockstep
