#include "scheduler/assignment.h"

#include <algorithm>

#include "kvstore/plan.h"

namespace lockstep {
namespace {

using Workers = std::vector<Member*>;

// Its readers from the start, or else those that have taken it over.
std::map<int, Workers> ReadersOfShards(const Workers& workers, bool streamed) {
  std::map<int, Workers> readers;
  std::map<int, Workers> adopters;
  for (Member* worker : workers) {
    if (streamed) readers[worker->rank].push_back(worker);
    for (const proto::Shard& shard : worker->ready->shards())
      readers[shard.number()].push_back(worker);
    for (const auto& [shard, problem] : worker->adopted_shards) {
      if (problem.empty()) adopters[shard].push_back(worker);
    }
  }
  readers.merge(adopters);
  return readers;
}

// False if every worker has tried and failed.
bool SeekReader(int shard, const Workers& workers, SchedulerEffects& effects) {
  Member* best = nullptr;
  bool may_yet = false;
  for (Member* worker : workers) {
    if (worker->opening_shard == shard) return true;
    if (worker->adopted_shards.contains(shard)) continue;
    may_yet = true;
    if (!worker->opening_shard &&
        (best == nullptr || worker->adopted_shards.size() < best->adopted_shards.size()))
      best = worker;
  }
  if (best == nullptr) return may_yet;
  best->opening_shard = shard;
  effects.Send(best->peer).set_open_shard(shard);
  return true;
}

}  // namespace

absl::StatusOr<std::string> AssignSlices(Roster& roster,
                                         const std::function<bool(const Member&)>& able,
                                         proto::Plan& plan, SchedulerEffects& effects) {
  Workers workers;
  std::vector<std::string> coming;
  for (Member& worker : roster.workers()) {
    if (able(worker)) {
      workers.push_back(&worker);
    } else if (worker.is_live() &&
               !(worker.request && worker.request->kind() == proto::PassRequest::LEAVE)) {
      coming.push_back(worker.Name());
    }
  }
  if (workers.empty()) {
    if (coming.empty()) return Failure("no worker is left");
    return "no worker is left, so the job waits for " + ListOfNames(coming);
  }
  std::map<int, Workers> readers = ReadersOfShards(workers, plan.streamed());
  std::string wait;
  for (int shard = 0; shard < plan.shard_samples_size(); ++shard) {
    const Range slices = SlicesOfShard(plan, shard);
    const bool is_anyones =
        !plan.streamed() && (plan.shard_samples_size() == 1 ||
                             (plan.shard_samples(shard) == 0 && !readers.contains(shard)));
    const Workers& team = is_anyones ? workers : readers[shard];
    for (int i = 0; i < std::ssize(team); ++i) {
      const Range part = EvenPart(slices.size(), std::ssize(team), i);
      for (auto slice = static_cast<int>(slices.begin + part.begin);
           slice < slices.begin + part.end; ++slice) {
        if (plan.slice_workers(slice) >= 0) plan.set_slice_workers(slice, team[i]->rank);
      }
    }
    const auto own = std::span(plan.slice_workers()).subspan(slices.begin, slices.size());
    if (!team.empty() || std::ranges::count(own, -1) == slices.size()) continue;
    if (!plan.streamed() && SeekReader(shard, workers, effects)) {
      wait = absl::StrCat("another worker opens shard ", shard);
      continue;
    }
    const std::string problem = plan.streamed()
                                    ? absl::StrCat("no other worker has the data of worker ", shard)
                                    : absl::StrCat("no other worker can read shard ", shard, " (",
                                                   workers[0]->adopted_shards[shard], ")");
    if (coming.empty()) return Failure(problem);
    wait = absl::StrCat(problem, ", so the job waits for ", ListOfNames(coming));
  }
  return wait;
}

}  // namespace lockstep
