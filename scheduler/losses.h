#pragma once

#include "scheduler/programs.h"

namespace lockstep {

// An outcome that is a failure even if a node has reported an exit status that cannot be one.
inline proto::Outcome AsFailure(int exit_status, std::string_view reason) {
  return OutcomeOf(exit_status > 0 && exit_status < 256 ? exit_status : kExitFailed, reason);
}

// Decides what happens when a node fails, exits or vanishes: it is started again, the job goes on
// without it, or the job ends. Nothing else takes a process off the roster.
class Losses {
 public:
  // All three must outlive it.
  Losses(Context& context, Roster& roster, Programs& programs)
      : context_(context), roster_(roster), programs_(programs) {}

  void OnFailure(const Member& from, const proto::Outcome& failure);
  bool OnNodeExited(const proto::NodeExited& exit);    // False if there is no such node.
  bool OnProgramNote(const proto::ProgramNote& note);  // Likewise.
  void OnPeerGone(const Member& member);
  void LetLeave(const Member& worker);
  // Gives up on a node's process, and has it started again if it `may_restart` and has restarts
  // left.
  void Lose(const Member& node, std::string_view why, int exit_status = kExitFailed,
            bool may_restart = true);
  // Has a sound worker started again, which uses up none of its restarts.
  void StartOver(const Member& worker);
  // For those that were killed before it was known that the programs use Lockstep, once it is.
  void RestartKilledWorkers();
  // Has all ranks started again, and returns true; or else ends the job with `failure`.
  bool RestartRanksOrEnd(const proto::Outcome& failure);
  // Ends the job with `error`. If that follows from losses, it names the last one as the cause.
  void EndWith(const absl::Status& error);

  void Serialize(Snapshot& snapshot) { snapshot(last_loss_); }

 private:
  // Takes the node's process off the roster, and has its launcher end it.
  void Drop(const Member& node, std::string_view why, bool restarts, bool together = false);
  void SendAway(const Member& node, const proto::Outcome& outcome);

  Context& context_;
  Roster& roster_;
  Programs& programs_;
  std::optional<proto::Outcome> last_loss_;
};

}  // namespace lockstep
