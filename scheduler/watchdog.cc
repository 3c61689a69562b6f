#include "scheduler/watchdog.h"

#include <set>

#include "job/job.h"

namespace lockstep {

void Watchdog::CheckOwnAbsence() {
  const absl::Duration node_timeout = NodeTimeout(context_.job);
  const absl::Duration patience = node_timeout + kTimeForTakeover;
  if (const absl::Duration gap = context_.now - std::exchange(last_check_, context_.now);
      gap > patience) {
    stood_still_ = gap;
    thawed_at_ = context_.now;
  }
  // The nodes' last heartbeats may have waited in the socket, so their loss can take a while to
  // show.
  if (context_.now - thawed_at_ < 2 * node_timeout && context_.kind->can_recover() &&
      std::ranges::none_of(context_.roster.nodes(), &Member::is_present))
    context_.End(kExitFailed, "this scheduler stood still for ", DurationText(stood_still_),
                 ", and its nodes exit after ", DurationText(patience), " without one");
}

void Watchdog::CheckMembers() {
  const absl::Duration node_timeout = NodeTimeout(context_.job);
  const absl::Duration start_timeout = StartTimeout(context_.job);
  const std::string lateness =
      absl::StrCat("did not register within ", DurationText(start_timeout), " (--start_timeout)");
  std::vector<std::string> absent;
  for (const Member& member : context_.roster.all()) {
    const absl::Time expected_since =
        member.role == proto::WORKER ? std::max(member.expected_since, programs_.ExpectedSince())
                                     : member.expected_since;
    if (member.is_present() && context_.now - member.last_heard > node_timeout) {
      const std::string why = "silent for " + DurationText(node_timeout) + ", --node_timeout";
      if (member.role != proto::LAUNCHER) {
        losses_.Lose(member, why);
        continue;
      }
      if (member.rank == 0) context_.End(kExitFailed, "the launcher was lost: ", why);
      losses_.OnPeerGone(member);
    } else if (member.state == Member::State::kExpected && member.role != proto::LAUNCHER &&
               context_.now - expected_since > start_timeout) {
      if (context_.kind->can_recover()) {
        losses_.Lose(member, "it " + lateness, kExitFailed, /*may_restart=*/false);
      } else {
        absent.push_back(member.Description());
      }
    }
  }
  CheckOwnAbsence();
  if (!absent.empty()) context_.End(kExitFailed, ListOfNames(absent), " ", lateness);
}

void Watchdog::CheckProgress() {
  constexpr absl::Duration kTimeForLastStep = absl::Seconds(10);
  if (context_.kind->has_own_deadlines() || programs_.ExpectedSince() > context_.now)
    NoteProgress();
  const absl::Duration limit = absl::Seconds(context_.job.step_timeout());
  const absl::Duration still = context_.now - last_progress_;
  const std::vector<const Member*> replaceable =
      context_.kind->can_recover() ? BusyWorkers() : std::vector<const Member*>();
  if (context_.interruption && still > kTimeForLastStep && context_.disk_backlog == 0) {
    context_.Warn("no last checkpoint is written, since the step waits for ", Laggards());
    context_.End(*context_.interruption);
  } else if (still > limit) {
    if (replaceable.empty())
      context_.End(kExitFailed, "the job has made no progress for ", DurationText(limit),
                   " (--step_timeout); it waits for ", Laggards());
    for (const Member* worker : replaceable)
      losses_.Lose(*worker,
                   absl::StrCat("stuck ", worker->Activity(), " in step ", worker->progress.step(),
                                " for ", DurationText(limit), ", --step_timeout"));
    NoteProgress();
  } else if (still > std::min(limit / 2, absl::Minutes(1)) && last_warning_ < last_progress_ &&
             context_.now - last_warning_ > limit && !replaceable.empty()) {
    last_warning_ = context_.now;
    context_.Warn("no progress for ", DurationText(still), ": the job waits for ", Laggards(),
                  ", and gives up on that after ", DurationText(limit), " (--step_timeout)");
  }
}

void Watchdog::CheckDisk() {
  const absl::Duration busy = context_.now - context_.disk_busy_since;
  if (context_.disk_backlog == 0 || busy < absl::Seconds(5) ||
      context_.now - last_disk_warning_ < absl::Minutes(30))
    return;
  last_disk_warning_ = context_.now;
  context_.Warn(Disk(), " has been busy with a checkpoint for ", DurationText(busy),
                "; training may have to wait for it",
                context_.job.checkpoint_steps() == 0 ? ", so checkpoints get rarer" : "");
}

std::vector<const Member*> Watchdog::BusyWorkers() const {
  std::vector<const Member*> busy;
  for (const Member& worker : context_.roster.workers()) {
    if (worker.is_present() && worker.progress.activity() != proto::Heartbeat::WAITING &&
        worker.progress.activity() != proto::Heartbeat::IDLE)
      busy.push_back(&worker);
  }
  return busy;
}

std::string Watchdog::Laggards() const {
  std::vector<std::string> names;
  for (const Member* worker : BusyWorkers())
    names.push_back(absl::StrCat(worker->Description(), " (", worker->Activity(), ", step ",
                                 worker->progress.step(), ")"));
  if (!names.empty()) return ListOfNames(names);
  if (context_.disk_backlog > 0) return Disk();
  std::set<int> awaited;
  for (const Member& worker : context_.roster.workers())
    awaited.insert(worker.progress.waiting_for().begin(), worker.progress.waiting_for().end());
  for (const Member& server : context_.roster.servers()) {
    if (awaited.empty() || awaited.contains(server.rank)) names.push_back(server.Description());
  }
  return ListOfNames(names);
}

}  // namespace lockstep
