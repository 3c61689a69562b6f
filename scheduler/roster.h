#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "base/status.h"
#include "proto/control.pb.h"
#include "proto/status.pb.h"

namespace lockstep {

struct Member {
  // "worker 1", and "worker 1 on host-b" once the host is known.
  std::string Name() const;
  std::string Description() const;
  bool registered() const { return !peer.empty(); }

  proto::Role role = proto::WORKER;
  int rank = 0;
  std::string peer;
  proto::Register registration;
  std::optional<proto::Address> address;  // A server's.
  std::optional<proto::Ready> ready;      // A worker's.
  std::optional<proto::SetUp> set_up;
  bool owes_answer = false;  // To the scheduler's current request to all servers.
  bool left = false;         // It has exited or hung up.

  absl::Time last_heard;
  proto::Heartbeat progress;
  double samples_per_second = 0;
  std::pair<absl::Time, int64_t> speed_mark;  // When it had done how many samples.
};

// The job's members: who has registered, and how each is doing.
class Roster {
 public:
  Roster(int num_workers, int num_servers);

  std::span<Member> workers() { return std::span(members_).first(num_workers_); }
  std::span<const Member> workers() const { return std::span(members_).first(num_workers_); }
  std::span<Member> servers() { return std::span(members_).subspan(num_workers_, num_servers_); }
  std::span<const Member> servers() const {
    return std::span(members_).subspan(num_workers_, num_servers_);
  }
  std::span<const Member> nodes() const {
    return std::span(members_).first(num_workers_ + num_servers_);
  }
  std::span<const Member> all() const {
    return members_;
  }  // The nodes, and a place for a launcher.

  // Gives `peer` the rank that it asks for, or else the lowest that is free.
  absl::StatusOr<Member*> Admit(const std::string& peer, const proto::Register& registration,
                                absl::Time now);

  // Both return null for a stranger.
  Member* Find(const std::string& peer);
  Member* Find(proto::Role role, int rank);

  static void NoteProgress(Member& member, const proto::Heartbeat& progress, absl::Time now);

  // Compute threads for each worker: the most that every host has cores for.
  int ThreadsPerWorker() const;

  // The GPUs of each worker, once all are ready: those of --gpus, or else a share of those that it
  // and other workers see. Where there are too few, workers use one together.
  std::vector<std::vector<int>> GpusOfWorkers(const proto::Job& job) const;

  // Whom the job waits for, such as "worker 2 on b (computing step 7)".
  std::string Laggards() const;

  void AddToStatus(absl::Time now, proto::JobStatus& status) const;

 private:
  std::span<Member> WithRole(proto::Role role);

  const size_t num_workers_;
  const size_t num_servers_;
  std::vector<Member> members_;
  std::map<std::string, Member*> by_peer_;
};

// "a, b and c", cut short with "and 5 more".
std::string ListOfNames(const std::vector<std::string>& names);

}  // namespace lockstep
