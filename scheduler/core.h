#pragma once

#include <memory>
#include <optional>
#include <string>

#include "scheduler/departures.h"
#include "scheduler/startup.h"
#include "scheduler/watchdog.h"

namespace lockstep {

// The scheduler without I/O. It admits nodes, hands each event to the part that decides on it, and
// announces the job's end. Each call takes the time, and leaves effects for TakeEffects. A message
// that makes no sense is counted and changes nothing.
class SchedulerCore {
 public:
  // `job` has been through FitToWorkers or ResumeJob.
  SchedulerCore(proto::Job job, int num_workers, int num_servers, JobFiles files, int cargo_port,
                absl::Time now);
  SchedulerCore(const SchedulerCore&) = delete;

  void OnMessage(const std::string& peer, const proto::Control& message, const Bytes& payload,
                 absl::Time now);
  // Its connection has closed, and has not come back in time.
  void OnPeerGone(const std::string& peer, absl::Time now);
  // Sends heartbeats and enforces deadlines. Call it once in each HeartbeatInterval.
  void OnTick(absl::Time now);
  void OnDisk(const DiskResult& result, absl::Time now);
  // Writes a checkpoint and then ends the job like this. A second call ends it at once, unless it
  // is for SIGTERM, which often reaches several of the job's processes.
  void Interrupt(const proto::Outcome& outcome, absl::Time now);
  void Warn(std::string_view text) { context_.Warn(text); }
  void CountDroppedMessage() { ++dropped_messages_; }
  // Call it first in a process that has restored this state. `account` is such as "was lost (...)".
  void TakeOver(std::string_view account, int cargo_port, absl::Duration pause);

  SchedulerEffects TakeEffects() { return std::exchange(context_.effects, {}); }
  // Whether there are effects that must not wait for the next event.
  bool has_news() const {
    return !context_.effects.messages.empty() || !context_.effects.lines.empty() ||
           !context_.effects.disk.empty();
  }
  const std::optional<proto::Outcome>& outcome() const { return context_.outcome; }
  // The job has ended, and its nodes have left or have had their time to.
  bool CanExit(absl::Time now) const;
  const proto::Job& job() const { return context_.job; }
  absl::Duration time_away() const { return context_.time_away; }
  int takeovers() const { return takeovers_; }
  int64_t dropped_messages() const { return dropped_messages_; }
  proto::JobStatus Status(absl::Time now) const;

  // Between events, when the effects have been taken.
  void Serialize(Snapshot& snapshot);

 private:
  absl::StatusOr<const Member*> Admit(const std::string& peer, const proto::Control& message);
  void AskForStacks(const std::string& peer);
  void Welcome(const Member& member);
  // Tells `node` of the cargo port, if it is of a kind that has cargo.
  void OfferCargoPort(const Member& node);
  void Refuse(const std::string& peer, const std::string& host, const absl::Status& cause);
  absl::StatusOr<bool> Handle(const Member& from, const proto::Control& message,
                              const Bytes& payload);
  // Call it after every event, with the error that the event has led to, if any.
  void Advance(absl::Status status = absl::OkStatus());
  void AnnounceEnd();

  Roster roster_;
  Context context_;
  Programs programs_{context_};
  Losses losses_{context_, roster_, programs_};
  Watchdog watchdog_{context_, programs_, losses_};
  Departures departures_{context_, losses_};
  Startup startup_;
  std::unique_ptr<JobKind> started_;
  std::deque<std::string> asking_stacks_;  // The latest few peers that have asked.
  std::optional<absl::Time> ended_at_;
  int64_t dropped_messages_ = 0;
  int refusals_ = 0;
  int takeovers_ = 0;
  int cargo_port_;
  bool is_interrupted_ = false;
};

}  // namespace lockstep
