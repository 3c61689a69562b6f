// The part of the scheduler's core that notices losses and gives up on nodes.

#include <algorithm>

#include "job/job.h"
#include "scheduler/core.h"

namespace lockstep {

using State = Member::State;

void SchedulerCore::OnFailure(Member& from, const proto::Outcome& failure, absl::Time now,
                              SchedulerEffects& effects) {
  // Another worker would only meet the same bad sample. But a newcomer's files are its own affair.
  const bool is_bad_input = failure.exit_status() == kExitBadInput;
  if (from.role == proto::WORKER && has_begun() && !(is_bad_input && from.set_up)) {
    Lose(from, failure.reason(), failure.exit_status(), !is_bad_input, now, effects);
  } else {
    Stop(FailedStatus(failure.exit_status()),
         from.role == proto::LAUNCHER ? failure.reason()
                                      : absl::StrCat(from.Description(), ": ", failure.reason()),
         now, effects);
  }
}

bool SchedulerCore::OnNodeExited(const proto::NodeExited& exit, absl::Time now,
                                 SchedulerEffects& effects) {
  Member* node = roster_.Find(exit.role(), exit.rank());
  if (node == nullptr || node->role == proto::LAUNCHER) return false;
  if (exit.restarts() < node->restarts || node->state == State::kLost) return true;  // Old news.
  node->host = exit.host_name();
  const int status = exit.outcome().exit_status();
  if (status == 0 && node->role == proto::WORKER) {
    if (node->is_live()) LetLeave(*node, now, effects);
  } else if (node->state == State::kLeft || (exit.by_itself() && !has_begun())) {
    // It would do the same again.
    roster_.Dismiss(*node, State::kLeft);
    Stop(FailedStatus(status), absl::StrCat(node->Description(), " ", exit.outcome().reason()), now,
         effects);
  } else {
    Lose(*node, "it " + exit.outcome().reason(), exit.by_itself() ? status : kExitFailed,
         /*may_restart=*/true, now, effects);
  }
  return true;
}

void SchedulerCore::LetLeave(Member& worker, absl::Time now, SchedulerEffects& effects) {
  if (worker.is_present()) {
    *effects.Send(worker.peer).mutable_stop() = OutcomeWith(0, "this worker has left the job");
    effects.dismissed.push_back(worker.peer);
  }
  roster_.Dismiss(worker, State::kLeft);
  if (key_job_) key_job_->OnLeft(worker, effects);
  if (training_)
    training_->OnLoss(worker,
                      survey_->is_native() ? worker.Description() + " exited with status 0" : "",
                      now, effects);
}

void SchedulerCore::Lose(Member& node, const std::string& why, int exit_status, bool may_restart,
                         absl::Time now, SchedulerEffects& effects) {
  if (outcome_) return;
  std::string what = absl::StrCat(node.Description(), " was lost (", why, ")");
  if (node.is_present()) {
    *effects.Send(node.peer).mutable_stop() =
        OutcomeWith(kExitFailed, "the scheduler has dropped this node: " + why);
    effects.dismissed.push_back(node.peer);
  }
  const Member* launcher = roster_.Find(proto::LAUNCHER, node.launcher);
  const bool restarts = may_restart && node.restarts < job_.max_restarts() && !key_job_ &&
                        !interruption_ && launcher->state != State::kLost;
  roster_.Dismiss(node, restarts ? State::kExpected : State::kLost);
  node.expected_since = now;
  node.restarts += restarts ? 1 : 0;
  if (launcher->is_present()) {
    proto::Replace& replace = *effects.Send(launcher->peer).mutable_replace();
    replace.set_role(node.role);
    replace.set_rank(node.rank);
    replace.set_restart(restarts ? node.restarts : 0);
  }
  last_loss_ = OutcomeWith(FailedStatus(exit_status), what);
  if (!restarts && !has_begun()) {
    Stop(FailedStatus(exit_status), what, now, effects);
    return;
  }
  if (restarts && launcher->is_present())
    absl::StrAppend(&what, " and is restarted (", node.restarts, " of ", job_.max_restarts(), ")");
  if (!restarts && node.restarts == job_.max_restarts())
    absl::StrAppend(&what, " and has no restart left");
  if (training_) {
    training_->OnLoss(node, what, now, effects);
  } else {
    effects.Warn(what, "; training has not begun, and waits for it");
  }
}

void SchedulerCore::OnPeerGone(const std::string& peer, absl::Time now, SchedulerEffects& effects) {
  Member* member = roster_.Find(peer);
  if (member == nullptr) return;
  if (outcome_ || member->role == proto::LAUNCHER) {
    roster_.Dismiss(*member, outcome_ ? State::kLeft : State::kLost);
    effects.dismissed.push_back(peer);
    if (member->rank == 0)
      Stop(kExitFailed, member->Description() + " was lost: its connection closed", now, effects);
    return;
  }
  Lose(*member, "its connection closed", kExitFailed, /*may_restart=*/true, now, effects);
  Advance(now, effects);
}

void SchedulerCore::CheckMembers(absl::Time now, SchedulerEffects& effects) {
  std::vector<std::string> absent;
  const std::string lateness = absl::StrCat("did not register within ",
                                            DurationText(StartTimeout(job_)), " (--start_timeout)");
  for (Member& member : roster_.all()) {
    if (member.is_present() && now - member.last_heard > NodeTimeout(job_)) {
      const std::string why =
          absl::StrCat("silent for ", DurationText(NodeTimeout(job_)), ", --node_timeout");
      if (member.role != proto::LAUNCHER)
        Lose(member, why, kExitFailed, /*may_restart=*/true, now, effects);
      if (member.role == proto::LAUNCHER && member.rank == 0)
        Stop(kExitFailed, "the launcher was lost: " + why, now, effects);
      if (member.role == proto::LAUNCHER) OnPeerGone(std::string(member.peer), now, effects);
    } else if (member.state == State::kExpected && member.role != proto::LAUNCHER &&
               now - member.expected_since > StartTimeout(job_)) {
      absent.push_back(member.Description());
      if (has_begun())
        Lose(member, "it " + lateness, kExitFailed, /*may_restart=*/false, now, effects);
    }
  }
  if (!absent.empty() && !has_begun())
    Stop(kExitFailed, absl::StrCat(ListOfNames(absent), " ", lateness), now, effects);
}

void SchedulerCore::CheckProgress(absl::Time now, SchedulerEffects& effects) {
  constexpr absl::Duration kTimeForLastStep = absl::Seconds(10);
  const absl::Duration limit = absl::Seconds(job_.step_timeout());
  const absl::Duration still = now - last_progress_;
  if (interruption_ && still > kTimeForLastStep && !training_->is_writing()) {
    effects.Warn("no last checkpoint is written, since the step waits for ", roster_.Laggards());
    Stop(interruption_->exit_status(), interruption_->reason(), now, effects);
  } else if (still > limit) {
    const std::vector<Member*> stuck = has_begun() ? roster_.BusyWorkers() : std::vector<Member*>();
    if (stuck.empty())
      Stop(kExitFailed,
           absl::StrCat("the job has made no progress for ", DurationText(limit),
                        " (--step_timeout); it waits for ", roster_.Laggards()),
           now, effects);
    for (Member* worker : stuck)
      Lose(*worker,
           absl::StrCat("stuck ", worker->Activity(), " in step ", worker->progress.step(), " for ",
                        DurationText(limit), ", --step_timeout"),
           kExitFailed, /*may_restart=*/true, now, effects);
    last_progress_ = now;
  } else if (still > std::min(limit / 2, absl::Minutes(1)) && last_complaint_ < last_progress_ &&
             now - last_complaint_ > limit && has_begun() && !roster_.BusyWorkers().empty()) {
    last_complaint_ = now;
    effects.Warn("no progress for ", DurationText(still), ": the job waits for ",
                 roster_.Laggards(), ", and gives up on that after ", DurationText(limit),
                 " (--step_timeout)");
  }
}

}  // namespace lockstep
