#include "scheduler/rank_waits.h"

#include <algorithm>
#include <set>

#include "base/text.h"
#include "scheduler/programs.h"

namespace lockstep {
namespace {

using Group = proto::Position::Group;

// A rank that has failed gets this long to be named as the cause.
constexpr double kPatienceSeconds = 2;
// A rank that has exited without a word may have made more calls than its last heartbeat says.
constexpr double kPatienceInDoubtSeconds = 6;

std::string WaitText(const Group& group, const std::vector<int>& absent) {
  return absl::StrCat("rank ", group.open().rank(), " waits in ", CallText(group.open()), " for ",
                      absent.empty() ? "the servers" : RankNames(absent));
}

}  // namespace

std::string CallText(const proto::CallOfRank& call) {
  return call.where().empty() ? call.what() : absl::StrCat(call.what(), " at ", call.where());
}

RankWaits::RankWaits(const Roster& roster) {
  std::map<std::pair<int, uint64_t>, int64_t> calls_made;  // By rank and group.
  for (const Member& worker : roster.workers()) {
    workers_[worker.ready->torch_rank()] = &worker;
    for (const Group& group : worker.progress.position().groups())
      calls_made[{worker.ready->torch_rank(), group.id()}] = group.calls_made();
  }
  for (const auto& [rank, worker] : workers_) {
    for (const Group& group : worker->progress.position().groups()) {
      if (!group.has_open() || !worker->is_present()) continue;
      Wait& wait = waits_.emplace(rank, Wait{&group})->second;
      for (const int other : group.ranks()) {
        if (workers_.contains(other) && calls_made[{other, group.id()}] <= group.open().number())
          wait.absent.push_back(other);
      }
    }
  }
}

std::vector<int> RankWaits::ExitedRanksOf(const Wait& wait) const {
  std::vector<int> exited;
  for (const int rank : wait.group->ranks()) {
    const auto worker = workers_.find(rank);
    if (worker == workers_.end() || worker->second->is_live()) continue;
    const bool is_in_vain = worker->second->progress.position().is_final()
                                ? std::ranges::count(wait.absent, rank) > 0
                                : wait.group->still_seconds() > kPatienceInDoubtSeconds;
    if (is_in_vain) exited.push_back(rank);
  }
  return exited;
}

// Old heartbeats cannot mislead: a call is complete only when all members have made it, and none of
// these ranks makes another before its own is complete.
std::vector<const RankWaits::Wait*> RankWaits::Deadlocked() const {
  std::vector<const Wait*> stuck;
  for (const auto& [rank, wait] : waits_) {
    if (wait.group->is_awaited() && wait.group->still_seconds() > kPatienceSeconds)
      stuck.push_back(&wait);
  }
  for (bool has_shrunk = true; has_shrunk;) {
    std::set<int> ranks;
    for (const Wait* wait : stuck) ranks.insert(wait->group->open().rank());
    has_shrunk =
        std::erase_if(stuck, [&](const Wait* wait) {
          return std::ranges::none_of(wait->absent, [&](int rank) { return ranks.contains(rank); });
        }) > 0;
  }
  return stuck;
}

std::optional<std::string> RankWaits::Problem(absl::Duration limit) const {
  for (const auto& [rank, wait] : waits_) {
    const Group& group = *wait.group;
    if (group.still_seconds() < std::min(kPatienceSeconds, group.timeout_seconds())) continue;
    if (const std::vector<int> exited = ExitedRanksOf(wait);
        !exited.empty() && group.still_seconds() > kPatienceSeconds)
      return WaitText(group, exited) +
             ", which exited without that call; every rank of a group must make the same calls";
    const absl::Duration timeout = std::min(limit, absl::Seconds(group.timeout_seconds()));
    if (absl::Seconds(group.still_seconds()) > timeout)
      return absl::StrCat(WaitText(group, wait.absent), ", and gives up after ",
                          DurationText(timeout),
                          timeout == limit ? " (--step_timeout)" : " (the group's timeout)");
  }
  std::vector<std::string> texts;
  std::map<std::vector<int>, uint64_t> first_with;  // The first group that has these ranks.
  for (const Wait* wait : Deadlocked()) {
    const Group& group = *wait->group;
    const std::vector<int> ranks(group.ranks().begin(), group.ranks().end());
    const bool is_first = first_with.try_emplace(ranks, group.id()).first->second == group.id();
    texts.push_back(absl::StrCat(WaitText(group, wait->absent), " (in ", is_first ? "a" : "another",
                                 " group of ", RankNames(ranks), ")"));
  }
  if (texts.empty()) return std::nullopt;
  return "the ranks wait for one another, in different groups: " + ListOfNames(texts);
}

void RankWaits::AddToStatus(proto::JobStatus& status) const {
  for (const auto& [rank, wait] : waits_) {
    // The scheduler's own row is the first.
    proto::JobStatus::Node& node = *status.mutable_nodes(1 + workers_.at(rank)->rank);
    if (!node.has_call()) node.set_call(CallText(wait.group->open()));
    for (const int absent : wait.absent) node.add_waiting_for(workers_.at(absent)->Name());
  }
}

}  // namespace lockstep
