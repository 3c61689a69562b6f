#include "scheduler/key_job.h"

#include <algorithm>

#include "scheduler/opening.h"
#include "scheduler/server_group.h"

namespace lockstep {

KeyJob::KeyJob(const proto::Job& job, Roster& roster, SchedulerEffects& effects)
    : job_(job), roster_(roster) {
  *setup_.mutable_job() = job;
  setup_.set_num_workers(static_cast<int>(roster.workers().size()));
  setup_.set_generation(1);
  std::vector<Member*> servers;
  for (Member& server : roster.servers()) servers.push_back(&server);
  SetUpServers(servers, setup_, effects);
  for (const Member& worker : roster.workers()) {
    if (!worker.is_live()) OnLeft(worker, effects);
  }
}

void KeyJob::OnLeft(const Member& worker, SchedulerEffects& effects) const {
  for (const Member& server : roster_.servers())
    effects.Send(server.peer).set_worker_left(worker.rank);
}

absl::StatusOr<bool> KeyJob::OnMessage(Member& from, const proto::Control& message,
                                       SchedulerEffects& effects) {
  if (message.has_set_up() && !from.set_up) {
    from.set_up = message.set_up();
    const auto is_done = [](const Member& node) { return node.set_up || !node.is_live(); };
    if (std::ranges::all_of(roster_.nodes(), is_done)) LogNodes(job_, roster_, effects);
    if (from.role != proto::SERVER || !std::ranges::all_of(roster_.servers(), is_done)) return true;
    for (const Member& worker : roster_.workers()) {
      if (worker.is_present()) *effects.Send(worker.peer).mutable_setup() = setup_;
    }
    return true;
  }
  if (!message.has_stall() || from.role != proto::SERVER) return false;
  // If every server has seen the same counts of messages, none is in flight.
  stalls_[from.rank] = message.stall();
  const std::string seen = message.stall().SerializeAsString();
  if (std::ranges::count(std::views::values(stalls_), seen, &proto::Stall::SerializeAsString) <
      std::ssize(roster_.servers()))
    return true;
  std::map<std::string, std::vector<std::string>> waiters;
  for (const proto::Stall::Worker& worker : message.stall().workers())
    waiters[worker.waits_for()].push_back(absl::StrCat("worker ", worker.rank()));
  std::vector<std::string> waits;
  for (const auto& [what, workers] : waiters)
    waits.push_back(absl::StrCat(ListOfNames(workers),
                                 workers.size() == 1 ? " waits for " : " wait for ", what));
  return Failure(
      "the workers wait for one another: ", ListOfNames(waits),
      "; a round needs a push from every worker that has neither exited nor reached the barrier");
}

}  // namespace lockstep
