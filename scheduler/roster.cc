#include "scheduler/roster.h"

#include <algorithm>
#include <climits>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "base/shape.h"
#include "base/text.h"
#include "job/job.h"

namespace lockstep {
namespace {

using proto::Heartbeat;

std::string RoleName(proto::Role role) { return absl::AsciiStrToLower(proto::Role_Name(role)); }

}  // namespace

std::string Member::Activity() const {
  if (state == State::kLeft) return "exited";
  if (state == State::kLost) return "lost";
  if (state == State::kExpected) return restarts > 0 ? "restarting" : "not registered";
  switch (progress.activity()) {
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

std::string Member::Name() const {
  return role == proto::LAUNCHER ? "the launcher" : absl::StrCat(RoleName(role), " ", rank);
}

std::string Member::Description() const {
  return host.empty() ? Name() : absl::StrCat(Name(), " on ", host);
}

Roster::Roster(int num_workers, int num_servers, absl::Time now) : first_workers_(num_workers) {
  AddPlaces(proto::WORKER, num_workers, 0, now);
  AddPlaces(proto::SERVER, num_servers, 0, now);
  AddPlaces(proto::LAUNCHER, 1, 0, now);
}

void Roster::Serialize(Snapshot& snapshot) {
  snapshot(first_workers_, members_);
  snapshot.set_roster(*this);
  for (Member& member : std::views::join(members_)) {
    if (member.is_present()) by_peer_[member.peer] = &member;
  }
}

void Roster::AddPlaces(proto::Role role, int count, int launcher, absl::Time now) {
  for (int i = 0; i < count; ++i) {
    Member& member = members_[role].emplace_back();
    member.role = role;
    member.rank = static_cast<int>(members_[role].size()) - 1;
    member.launcher = launcher;
    member.expected_since = now;
  }
}

absl::StatusOr<const Member*> Roster::Admit(const std::string& peer,
                                            const proto::Register& registration, absl::Time now) {
  if (!proto::Role_IsValid(registration.role())) return BadInput("it has no known role");
  std::deque<Member>& places = members_[registration.role()];
  const auto is_free = [](const Member& place) {
    return !place.is_present() && place.state != Member::State::kLeft;
  };
  int rank = registration.has_rank()
                 ? registration.rank()
                 : static_cast<int>(std::ranges::find_if(places, is_free) - places.begin());
  if (const int count = registration.new_workers(); registration.has_new_workers()) {
    if (registration.role() != proto::LAUNCHER || count < 1 ||
        count > kMaxNodes - std::ssize(workers()))
      return BadInput("a job can have up to ", kMaxNodes, " workers");
    rank = static_cast<int>(places.size());
    AddPlaces(proto::LAUNCHER, 1, rank, now);
    AddPlaces(proto::WORKER, count, rank, now);
  }
  if (Find(registration.role(), rank) == nullptr)
    return BadInput("the job has room for ",
                    Count(std::ssize(places), RoleName(registration.role())), " only");
  Member& member = places[rank];
  if (!is_free(member))
    return BadInput(member.Description(), " has registered already",
                    registration.role() == proto::WORKER
                        ? "; a worker can run only one program that joins the job"
                        : "");
  static_cast<Process&>(member) = {
      .peer = peer, .registration = registration, .last_heard = now, .speed_mark = {now, 0}};
  member.state = Member::State::kPresent;
  member.host = registration.host_name();
  ++member.incarnation;
  return by_peer_[peer] = &member;
}

void Roster::Dismiss(const Member& member, Member::State state, absl::Time now) {
  by_peer_.erase(member.peer);
  Edit(member).state = state;
  Edit(member).expected_since = now;
  if (state == Member::State::kExpected) ++Edit(member).restarts;
}

const Member* Roster::Find(proto::Role role, int rank) const {
  const bool exists = proto::Role_IsValid(role) && rank >= 0 && rank < std::ssize(members_[role]);
  return exists ? &members_[role][rank] : nullptr;
}

const Member* Roster::Hear(const std::string& peer, absl::Time now) {
  const auto entry = by_peer_.find(peer);
  if (entry == by_peer_.end()) return nullptr;
  entry->second->last_heard = now;
  return entry->second;
}

bool Roster::NoteAddress(const Member& server, const proto::Address& address) {
  if (server.role != proto::SERVER || server.address) return false;
  Edit(server).address = address;
  return true;
}

bool Roster::NoteReady(const Member& worker, const proto::Ready& ready, int num_shards) {
  const auto is_plausible = [](const proto::Shard& shard) {
    const auto [fewer, more] = std::minmax({shard.train_samples(), shard.val_samples()});
    return fewer >= 0 && more < int64_t{1} << 40;
  };
  const std::vector<int> shards = ready.kind() == proto::Ready::NATIVE
                                      ? FirstShards(worker.rank, first_workers_, num_shards)
                                      : std::vector<int>();
  if (worker.role != proto::WORKER || worker.ready || !proto::Ready::Kind_IsValid(ready.kind()) ||
      !std::ranges::equal(ready.shards(), shards, {}, &proto::Shard::number) ||
      !std::ranges::all_of(ready.shards(), is_plausible))
    return false;
  Edit(worker).ready = ready;
  return true;
}

bool Roster::NoteSetUp(const Member& node, const proto::SetUp& set_up) {
  if (!node.ready && !node.address) return false;
  Edit(node).set_up = set_up;
  ++Edit(node).setups_done;
  return true;
}

void Roster::NoteHeartbeat(const Member& sender, const Heartbeat& progress, absl::Time now) {
  Member& member = Edit(sender);
  member.progress = progress;
  member.progress.clear_spans();
  const auto [then, samples] = member.speed_mark;
  if (now - then < absl::Seconds(1) || progress.samples() <= samples) return;
  member.samples_per_second =
      static_cast<double>(progress.samples() - samples) / absl::ToDoubleSeconds(now - then);
  member.speed_mark = {now, progress.samples()};
}

int Roster::CoresOf(const Member& worker) const {
  // Servers mostly run while workers wait, so they get cores of their own only on large hosts.
  constexpr int kCoresForEachServerCore = 8;
  const auto beside_it = [&](const std::deque<Member>& members) {
    return static_cast<int>(std::ranges::count_if(members, [&](const Member& node) {
      return node.registration.core_pool() == worker.registration.core_pool();
    }));
  };
  const int cores = std::max(1, worker.registration.cores());
  const int for_servers = std::min(beside_it(servers()), cores / kCoresForEachServerCore);
  return std::max(1, (cores - for_servers) / beside_it(workers()));
}

int Roster::ThreadsPerWorker() const {
  int threads = INT_MAX;
  for (const Member& worker : workers()) threads = std::min(threads, CoresOf(worker));
  return threads;
}

std::vector<int> Roster::GpusOf(const Member& worker, const proto::Job& job) const {
  const int count = worker.ready->gpu_ids_size();
  if (count == 0) return {};
  if (!job.gpus().empty()) return {job.gpus().begin(), job.gpus().end()};
  const auto sees_the_same = [&](const Member& other) {
    return other.ready && std::ranges::equal(other.ready->gpu_ids(), worker.ready->gpu_ids());
  };
  const int64_t place =
      std::count_if(workers().begin(), workers().begin() + worker.rank, sees_the_same);
  const Range share = EvenPart(count, std::ranges::count_if(workers(), sees_the_same), place);
  std::vector<int> gpus;
  for (int64_t gpu = share.begin; gpu < share.end; ++gpu) gpus.push_back(static_cast<int>(gpu));
  if (gpus.empty()) gpus.push_back(static_cast<int>(place % count));
  return gpus;
}

void Roster::AddToStatus(absl::Time now, proto::JobStatus& status) const {
  for (const Member& member : nodes()) {
    const Heartbeat& progress = member.progress;
    proto::JobStatus::Node& node = *status.add_nodes();
    node.set_name(member.Name());
    node.set_host(member.host);
    node.set_pid(member.registration.pid());
    node.set_state(member.Activity());
    node.set_step(progress.step());
    node.set_samples_per_second(member.samples_per_second);
    node.set_data_seconds(progress.data_seconds());
    node.set_compute_seconds(progress.compute_seconds());
    node.set_waiting_seconds(progress.waiting_seconds());
    node.set_silent_seconds(member.is_present() ? absl::ToDoubleSeconds(now - member.last_heard)
                                                : 0);
    node.set_dropped_messages(progress.dropped_messages());
    node.set_refused_connections(progress.refused_connections());
    node.set_peak_memory_bytes(progress.peak_memory_bytes());
    node.set_tcp_bytes(progress.tcp_bytes());
    node.set_pushed_bytes(progress.pushed_bytes());
    node.set_cpu_seconds(progress.cpu_seconds());
    node.set_restarts(member.restarts);
    if (!member.is_present()) continue;
    for (const int rank : progress.waiting_for()) {
      node.add_waiting_for(
          absl::StrCat(member.role == proto::WORKER ? "server " : "worker ", rank));
    }
  }
}

std::vector<int> FirstShards(int rank, int num_workers, int num_shards) {
  if (rank >= std::min(num_workers, num_shards)) return {rank % num_shards};
  std::vector<int> shards;
  for (int shard = rank; shard < num_shards; shard += num_workers) shards.push_back(shard);
  return shards;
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
