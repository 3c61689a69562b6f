#pragma once

#include "scheduler/crew.h"
#include "scheduler/losses.h"
#include "scheduler/script_log.h"
#include "scheduler/script_saver.h"

namespace lockstep {

// A job of users' scripts. The workers hold the model, and run from meeting to meeting without it.
// Whatever else is needed, it does while they all stand at one call, halting them if need be: it
// brings laggards and newcomers level, takes checkpoints, and forms the next team.
//
// Only when no member is left, or the tables are lost, does it go back to a checkpoint.
class ScriptJob : public JobKind {
 public:
  // The references must outlive it. `origin` is what the job starts from, and `notes` end the log's
  // opening.
  ScriptJob(Context& context, Losses& losses, const Workload& workload, const Checkpoint& origin,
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
  // What has been done at the call that the members stand at.
  struct Progress {
    void Serialize(Snapshot& snapshot) { snapshot(call, is_logged, has_checkpoint, has_file); }

    int64_t call = -1;
    bool is_logged = false;
    bool has_checkpoint = false;
    bool has_file = false;
  };

  void OnRaise(const Member& worker, const proto::Stand& stand);
  // Each of these does one thing, and returns false if the job has to wait.
  absl::StatusOr<bool> AdvanceOnce();
  absl::StatusOr<bool> AdvanceTransfer();
  absl::StatusOr<bool> AdvanceServers();
  absl::StatusOr<bool> FindMembers();
  absl::StatusOr<bool> EndWithoutWorkers();
  absl::StatusOr<bool> AttendTo(const proto::Stand& stand);
  absl::StatusOr<bool> LetGo(const proto::Stand& stand);

  // These return whether they have begun a transfer.
  absl::StatusOr<bool> MendDrift(const proto::Stand& stand);
  bool ServeNewcomers(const proto::Stand& stand);
  bool IsCheckpointDue(const proto::Stand& stand) const;
  bool NeedsSafeStand() const;
  Crew::Workers Wanting(proto::Stand::Kind kind) const;  // Those that are set up.
  std::vector<std::string> Coming() const;  // The names of live workers that are no members.
  void Deliver(proto::Parcel::Purpose purpose, const Member* giver, Crew::Workers takers);
  void Save(proto::Parcel::Purpose purpose, std::string file = "");

  Context& context_;
  Losses& losses_;
  const Workload& workload_;
  const Workload held_;  // What the servers hold of it.
  std::vector<std::string> notes_;
  ServerGroup servers_;
  Crew crew_{context_};
  Incidents incidents_{context_};
  ScriptLog log_{context_, workload_};
  ScriptSaver saver_{context_, held_.layout, servers_};
  std::optional<Relay> relay_;  // To workers.

  std::optional<Checkpoint> source_;  // For the next first member, while there is none.
  bool is_opening_ = false;
  bool gathers_all_ = true;  // The first team waits for every worker that is coming.
  bool is_closed_ = false;   // The script's last job has written its model.
  Progress progress_;
  int64_t raised_in_ = -1;  // The call in which a member last raised an exception.
};

}  // namespace lockstep
