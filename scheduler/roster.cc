#include "scheduler/roster.h"

#include <algorithm>
#include <climits>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "base/shape.h"
#include "base/text.h"

namespace lockstep {
namespace {

using proto::Heartbeat;

std::string RoleName(proto::Role role) { return absl::AsciiStrToLower(proto::Role_Name(role)); }

std::string StateOf(const Member& member) {
  if (member.left) return "exited";
  if (!member.registered()) return "not registered";
  switch (member.progress.activity()) {
    case Heartbeat::STARTING:
      return "starting";
    case Heartbeat::DATA:
      return "reading data";
    case Heartbeat::COMPUTE:
      return "computing";
    case Heartbeat::WAITING:
      return "waiting";
    default:
      return "idle";
  }
}

}  // namespace

std::string Member::Name() const {
  return role == proto::LAUNCHER ? "the launcher" : absl::StrCat(RoleName(role), " ", rank);
}

std::string Member::Description() const {
  return registration.host_name().empty() ? Name()
                                          : absl::StrCat(Name(), " on ", registration.host_name());
}

Roster::Roster(int num_workers, int num_servers)
    : num_workers_(num_workers), num_servers_(num_servers) {
  for (int rank = 0; rank < num_workers; ++rank) members_.push_back({proto::WORKER, rank});
  for (int rank = 0; rank < num_servers; ++rank) members_.push_back({proto::SERVER, rank});
  members_.push_back({proto::LAUNCHER, 0});
}

std::span<Member> Roster::WithRole(proto::Role role) {
  if (role == proto::WORKER) return workers();
  if (role == proto::SERVER) return servers();
  return std::span(members_).last(role == proto::LAUNCHER ? 1 : 0);
}

absl::StatusOr<Member*> Roster::Admit(const std::string& peer, const proto::Register& registration,
                                      absl::Time now) {
  const std::span<Member> places = WithRole(registration.role());
  const auto first_free = std::ranges::find_if_not(places, &Member::registered);
  Member* member = Find(registration.role(), registration.has_rank()
                                                 ? registration.rank()
                                                 : static_cast<int>(first_free - places.begin()));
  if (member == nullptr)
    return BadInput("the job has room for ",
                    Count(std::ssize(places), RoleName(registration.role())), " only");
  if (member->registered()) return BadInput(member->Description(), " has registered already");
  member->peer = peer;
  member->registration = registration;
  member->last_heard = member->speed_mark.first = now;
  by_peer_[peer] = member;
  return member;
}

Member* Roster::Find(const std::string& peer) {
  const auto entry = by_peer_.find(peer);
  return entry == by_peer_.end() ? nullptr : entry->second;
}

Member* Roster::Find(proto::Role role, int rank) {
  const std::span<Member> places = WithRole(role);
  return rank >= 0 && rank < std::ssize(places) ? &places[rank] : nullptr;
}

void Roster::NoteProgress(Member& member, const Heartbeat& progress, absl::Time now) {
  member.progress = progress;
  const auto [then, samples] = member.speed_mark;
  if (now - then < absl::Seconds(1) || progress.samples() <= samples) return;
  member.samples_per_second =
      static_cast<double>(progress.samples() - samples) / absl::ToDoubleSeconds(now - then);
  member.speed_mark = {now, progress.samples()};
}

int Roster::ThreadsPerWorker() const {
  // Servers mostly run while workers wait, so they get cores of their own only on large hosts.
  constexpr int kCoresForEachServerCore = 8;
  std::map<std::pair<std::string, proto::Role>, int> sharing;
  for (const Member& node : nodes()) ++sharing[{node.registration.core_pool(), node.role}];
  int threads = INT_MAX;
  for (const Member& worker : workers()) {
    const std::string& pool = worker.registration.core_pool();
    const int cores = std::max(1, worker.registration.cores());
    const int for_servers =
        std::min(sharing[{pool, proto::SERVER}], cores / kCoresForEachServerCore);
    threads =
        std::min(threads, std::max(1, (cores - for_servers) / sharing[{pool, proto::WORKER}]));
  }
  return threads;
}

std::vector<std::vector<int>> Roster::GpusOfWorkers(const proto::Job& job) const {
  std::map<std::string, std::vector<const Member*>> sharing;
  for (const Member& worker : workers()) {
    if (!worker.ready->gpu_ids().empty())
      sharing[absl::StrJoin(worker.ready->gpu_ids(), ",")].push_back(&worker);
  }
  std::vector<std::vector<int>> gpus(num_workers_);
  for (const auto& [ids, group] : sharing) {
    const int count = group[0]->ready->gpu_ids_size();
    for (int i = 0; i < std::ssize(group); ++i) {
      std::vector<int>& own = gpus[group[i]->rank];
      own.assign(job.gpus().begin(), job.gpus().end());
      if (!own.empty()) continue;
      const Range share = EvenPart(count, std::ssize(group), i);
      for (int64_t gpu = share.begin; gpu < share.end; ++gpu) own.push_back(static_cast<int>(gpu));
      if (own.empty()) own.push_back(i % count);
    }
  }
  return gpus;
}

std::string Roster::Laggards() const {
  std::vector<std::string> busy;
  std::set<int> awaited;
  for (const Member& worker : workers()) {
    const Heartbeat::Activity activity = worker.progress.activity();
    awaited.insert(worker.progress.waiting_for().begin(), worker.progress.waiting_for().end());
    if (activity == Heartbeat::WAITING || activity == Heartbeat::IDLE) continue;
    busy.push_back(absl::StrCat(worker.Description(), " (", StateOf(worker), ", step ",
                                worker.progress.step(), ")"));
  }
  if (!busy.empty()) return ListOfNames(busy);
  for (const Member& server : servers()) {
    if (awaited.empty() || awaited.contains(server.rank)) busy.push_back(server.Description());
  }
  return ListOfNames(busy);
}

void Roster::AddToStatus(absl::Time now, proto::JobStatus& status) const {
  for (const Member& member : nodes()) {
    const Heartbeat& progress = member.progress;
    proto::JobStatus::Node& node = *status.add_nodes();
    node.set_name(member.Name());
    node.set_host(member.registration.host_name());
    node.set_pid(member.registration.pid());
    node.set_state(StateOf(member));
    node.set_step(progress.step());
    node.set_samples_per_second(member.samples_per_second);
    node.set_data_seconds(progress.data_seconds());
    node.set_compute_seconds(progress.compute_seconds());
    node.set_waiting_seconds(progress.waiting_seconds());
    node.set_silent_seconds(
        member.registered() && !member.left ? absl::ToDoubleSeconds(now - member.last_heard) : 0);
    node.set_dropped_messages(progress.dropped_messages());
    node.set_refused_connections(progress.refused_connections());
    node.set_peak_memory_bytes(progress.peak_memory_bytes());
    node.set_tcp_bytes(progress.tcp_bytes());
    if (member.left) continue;
    for (const int rank : progress.waiting_for()) {
      node.add_waiting_for(
          Member{member.role == proto::WORKER ? proto::SERVER : proto::WORKER, rank}.Name());
    }
  }
}

std::string ListOfNames(const std::vector<std::string>& names) {
  constexpr size_t kLongestList = 8;
  if (names.size() < 2) return absl::StrJoin(names, "");
  const size_t shown = std::min(names.size() - 1, kLongestList);
  const std::string last =
      shown + 1 == names.size() ? names.back() : absl::StrCat(names.size() - shown, " more");
  return absl::StrCat(absl::StrJoin(std::span(names).first(shown), ", "), " and ", last);
}

}  // namespace lockstep
