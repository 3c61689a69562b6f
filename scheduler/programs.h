#pragma once

#include <optional>
#include <string>
#include <vector>

#include "scheduler/job_kind.h"

namespace lockstep {

// What is known of the user's programs that the workers run, until they begin to train or to use
// keys. Under torch.distributed they never do: they are then **ranks**, which fail and start again
// all together. One rank's failure soon makes the others fail, so this waits a moment and then
// names the one that was first.
class Programs {
 public:
  // `context` must outlive it.
  explicit Programs(Context& context);

  // Whether a launcher tells of them, and the job is one in which that counts.
  bool are_watched() const;
  // True unless they are known to use Lockstep, and not torch.distributed.
  bool AreRanks() const;
  bool MayRestartRanks() const;
  int restarts() const { return restarts_; }
  // From when --start_timeout counts for workers. A program need not join the job, unless one has.
  absl::Time ExpectedSince() const;
  bool AreStillRunning() const;

  void NoteJoined() { joined_at_ = std::min(joined_at_, context_.now); }
  void OnNote(const Member& worker, const proto::ProgramNote& note);
  void OnExit(const Member& worker) { programs_[worker.rank].has_exited = true; }
  // `how` is such as "exited with status 1".
  void OnFailure(const Member& worker, const proto::Outcome& how);
  // Like OnFailure, for one that was ended from outside. If it is not known yet whether they are
  // ranks, the others get some time to show it.
  void OnKilled(const Member& worker, const proto::Outcome& how);
  // Returns those workers, with how they ended, once the others have shown that they are no ranks.
  // They count as failed no longer.
  std::vector<std::pair<int, proto::Outcome>> TakeKilledWorkers();
  // For a failure that is no single worker's.
  void Fail(std::string_view reason);

  // Has the signal that `interruption` stands for passed on to the ranks, which may want to save
  // something. False if no ranks run, or they have had one.
  bool PassOn(const proto::Outcome& interruption);

  bool is_failing() const;
  // Notices programs that wait in vain. Returns the first failure, once that is certain, or the
  // interruption, once the ranks can make no more calls.
  std::optional<proto::Outcome> Verdict();
  void OnRestart();

  // At the end. Returns whether they were.
  bool WarnOfIndependentCopies() const;
  void AddToStatus(proto::JobStatus& status) const;

  void Serialize(Snapshot& snapshot) {
    snapshot(programs_, started_at_, imports_lockstep_, has_peers_, ignore_their_group_, joined_at_,
             failing_since_, common_failure_, interruption_, restarts_);
  }

 private:
  struct Program {
    void Serialize(Snapshot& snapshot) {
      snapshot(pid, is_python, has_begun_init, in_init_since, ending_since, raised_at, exception,
               has_exited, failure, sees_one_process, was_killed_early);
    }

    int pid = 0;
    bool is_python = false;
    bool has_begun_init = false;
    absl::Time in_init_since = absl::InfiniteFuture();
    absl::Time ending_since = absl::InfiniteFuture();
    absl::Time raised_at = absl::InfiniteFuture();
    std::string exception;
    bool has_exited = false;
    std::optional<proto::Outcome> failure;
    bool sees_one_process = false;
    bool was_killed_early = false;  // Before any had used Lockstep.

    bool is_running() const { return pid != 0 && !has_exited; }
  };

  bool UsesLockstep() const;
  bool UsesDistributed() const;
  bool UsesOwnBackEnd() const;
  bool AreAllFailuresEarlyKills() const;
  int RankOf(const Member& worker) const;
  void CheckAccelerate();
  void CheckWaits();
  proto::Outcome Account(const Member& worker) const;

  Context& context_;
  std::vector<Program> programs_;  // By worker.
  absl::Time started_at_;
  bool imports_lockstep_ = false;
  bool has_peers_ = false;
  bool ignore_their_group_ = false;  // As Accelerate does without cpu=True.
  absl::Time joined_at_ = absl::InfiniteFuture();
  absl::Time failing_since_ = absl::InfiniteFuture();
  std::optional<std::pair<absl::Time, proto::Outcome>> common_failure_;
  std::optional<proto::Outcome> interruption_;
  int restarts_ = 0;
};

// "rank 1", or "ranks 1 and 2".
std::string RankNames(const std::vector<int>& ranks);

}  // namespace lockstep
