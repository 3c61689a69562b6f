#pragma once

#include <array>
#include <deque>
#include <map>
#include <optional>
#include <ranges>
#include <span>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "base/status.h"
#include "proto/status.pb.h"
#include "scheduler/snapshot.h"

namespace lockstep {

// What a node's process has told the scheduler.
struct Process {
  void Serialize(Snapshot& snapshot) {
    snapshot(peer, registration, address, ready, set_up, setups_done, last_heard, progress,
             samples_per_second, speed_mark);
  }

  std::string peer;
  proto::Register registration;
  std::optional<proto::Address> address;  // A server's.
  std::optional<proto::Ready> ready;      // A worker's.
  std::optional<proto::SetUp> set_up;     // The latest.
  int setups_done = 0;

  absl::Time last_heard;
  proto::Heartbeat progress;
  double samples_per_second = 0;
  std::pair<absl::Time, int64_t> speed_mark;  // When it had done how many samples.
};

// A place in the job. It lasts while processes come and go.
struct Member : Process {
  enum class State : uint8_t {
    kExpected,  // Its start, or a restart, is under way.
    kPresent,
    kLost,
    kLeft,  // By its own choice, or after the job's end.
  };

  // "worker 1", and "worker 1 on host-b" once the host is known.
  std::string Name() const;
  std::string Description() const;
  bool is_present() const { return state == State::kPresent; }
  bool is_live() const { return is_present() || state == State::kExpected; }
  // What it is doing, such as "computing".
  std::string Activity() const;
  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): it includes that one.
  void Serialize(Snapshot& snapshot) {
    Process::Serialize(snapshot);
    snapshot(role, rank, state, expected_since, host, launcher, incarnation, restarts,
             free_restarts);
  }

  proto::Role role = proto::WORKER;
  int rank = 0;
  State state = State::kExpected;
  absl::Time expected_since;
  std::string host;
  int launcher = 0;          // The rank of the one that starts it.
  uint32_t incarnation = 0;  // Counts the processes that have filled the place.
  int restarts = 0;
  int free_restarts = 0;  // Those of them that were not its fault, and so do not count.
};

// A value for each worker's process. It starts afresh when another process takes the worker's
// place.
template <typename T>
class PerProcess {
 public:
  T& operator[](const Member& worker) {
    auto& [incarnation, value] = values_[worker.rank];
    if (std::exchange(incarnation, worker.incarnation) != worker.incarnation) value = T();
    return value;
  }
  const T& operator[](const Member& worker) const {
    const auto entry = values_.find(worker.rank);
    const bool is_known = entry != values_.end() && entry->second.first == worker.incarnation;
    return is_known ? entry->second.second : fresh_;
  }
  void Serialize(Snapshot& snapshot) { snapshot(values_); }

 private:
  std::map<int, std::pair<uint32_t, T>> values_;
  const T fresh_{};
};

// The job's members: who has registered, and what each has said of itself. Only the roster changes
// them, and references to them stay valid.
class Roster {
 public:
  Roster(int num_workers, int num_servers, absl::Time now);

  const std::deque<Member>& workers() const { return members_[proto::WORKER]; }
  const std::deque<Member>& servers() const { return members_[proto::SERVER]; }
  auto nodes() const { return std::views::join(std::span(members_).first(2)); }
  auto all() const { return std::views::join(members_); }  // The nodes, and the launchers.
  int first_workers() const { return first_workers_; }     // Those that did not join later.
  const Member* Find(proto::Role role, int rank) const;    // Null if there is no such place.

  // Gives `peer` the rank that it asks for, or else the lowest that is free. A launcher that joins
  // gets places for its workers at the end.
  absl::StatusOr<const Member*> Admit(const std::string& peer, const proto::Register& registration,
                                      absl::Time now);
  // From now on its process is a stranger. If another is kExpected, that counts as a restart.
  void Dismiss(const Member& member, Member::State state, absl::Time now);

  void ForgiveRestart(const Member& member) { ++Edit(member).free_restarts; }

  // Notes a sign of life from `peer`, and returns its place. Null for a stranger.
  const Member* Hear(const std::string& peer, absl::Time now);
  void NoteHeartbeat(const Member& sender, const proto::Heartbeat& progress, absl::Time now);
  void NoteHost(const Member& member, const std::string& host) { Edit(member).host = host; }
  // These return false, and change nothing, for a message that does not fit its sender.
  bool NoteAddress(const Member& server, const proto::Address& address);
  bool NoteReady(const Member& worker, const proto::Ready& ready, int num_shards);
  bool NoteSetUp(const Member& node, const proto::SetUp& set_up);

  // A worker's share of the cores of its host.
  int CoresOf(const Member& worker) const;
  // Compute threads for each worker: the most that every host has cores for.
  int ThreadsPerWorker() const;

  // The GPUs of a worker that is ready: those of --gpus, or else a share of those that it and other
  // workers see. Where there are too few, workers use one together.
  std::vector<int> GpusOf(const Member& worker, const proto::Job& job) const;

  void AddToStatus(absl::Time now, proto::JobStatus& status) const;

  void Serialize(Snapshot& snapshot);

 private:
  Member& Edit(const Member& member) { return members_[member.role][member.rank]; }
  void AddPlaces(proto::Role role, int count, int launcher, absl::Time now);

  int first_workers_;
  std::array<std::deque<Member>, 3> members_;  // By role.
  std::map<std::string, Member*> by_peer_;
};

// The shards that worker `rank` of `num_workers` opens when it starts.
std::vector<int> FirstShards(int rank, int num_workers, int num_shards);

// "a, b and c", cut short with "and 5 more".
std::string ListOfNames(const std::vector<std::string>& names);

}  // namespace lockstep
