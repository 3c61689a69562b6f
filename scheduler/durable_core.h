#pragma once

#include <map>
#include <memory>

#include "job/run_folder.h"
#include "net/session.h"
#include "scheduler/core.h"
#include "scheduler/journal.h"

namespace lockstep {

// The core and its sessions with the nodes, kept so that another process can take them over.
//
// Each event is in the journal before any of its effects is handed out, and so before a node gets
// a receipt for it. The journal begins with a snapshot. The core is deterministic, so a successor
// that replays the rest has the same state and the same unacknowledged messages. To the nodes it is
// then a connection that has dropped and come back. Cargo is no part of that: the journal has
// only its size, and what is under way in a takeover is lost.
class DurableCore {
 public:
  // How the first scheduler was started.
  struct Origin {
    void Serialize(Snapshot& snapshot) {
      snapshot(flags, num_workers, num_servers, port, cargo_port, working_folder, started_at,
               earlier_lines);
    }

    proto::Job flags;
    int num_workers = 0;
    int num_servers = 0;
    int port = 0;
    std::string working_folder;
    absl::Time started_at;
    LogCount earlier_lines;  // Of other runs, in a log's file that the scheduler writes itself.
    int cargo_port = 0;
  };

  struct Tick {};
  struct PeerGone {
    void Serialize(Snapshot& snapshot) { snapshot(peer); }
    std::string peer;
  };
  struct Warning {
    void Serialize(Snapshot& snapshot) { snapshot(text); }
    std::string text;
  };
  struct Written {};  // All lines, epochs and scalars so far have left the process.
  using Cargo = SchedulerEffects::Message;
  // An outcome is an interruption.
  using Event =
      std::variant<Tick, Frame, Cargo, PeerGone, DiskResult, proto::Outcome, Warning, Written>;

  struct Effects : SchedulerEffects {
    std::vector<Frame> frames;  // These two carry out `messages`.
    std::vector<Cargo> cargo;
  };

  DurableCore(Origin origin, proto::Job job, JobFiles files);
  // From what a journal holds. Call TakeOver next.
  static absl::StatusOr<std::unique_ptr<DurableCore>> Restore(std::string_view journal);

  // Writes a snapshot, and a new one whenever the events after it are larger than it and than
  // `least_bytes`. `journal` must outlive this.
  void KeepIn(Journal& journal, size_t least_bytes = 4 << 20);
  // `account` is such as "was lost (...)". The effects have the lines that were not `shown`, and
  // what may not have reached the run's folder. Call KeepIn before taking them.
  void TakeOver(std::string_view account, const LogCount& shown, int cargo_port, absl::Time now,
                absl::Time wall_time);

  // `wall_time` is for the log.
  void On(Event event, absl::Time now, absl::Time wall_time);
  Effects TakeEffects() { return std::exchange(effects_, {}); }
  bool has_unwritten() const { return has_unwritten_; }

  const Origin& origin() const { return origin_; }
  const SchedulerCore& core() const { return core_; }
  bool CanExit(absl::Time now) const { return core_.CanExit(CoreTime(now)); }
  proto::JobStatus Status(absl::Time now) const { return core_.Status(CoreTime(now)); }
  std::vector<std::string> Peers() const;  // Those that have not been dismissed.

 private:
  struct Peer {
    void Serialize(Snapshot& snapshot) { snapshot(session, dismissed_at); }

    Session<Envelope> session{kSchedulerQueueMessages};
    // Its last message is kept for a while longer, in case a successor has to repeat it.
    std::optional<absl::Time> dismissed_at;
  };
  struct UnwrittenLine {
    void Serialize(Snapshot& snapshot) { snapshot(line.severity, line.text, line.time, count); }

    SchedulerEffects::Line line;
    LogCount count;  // With it.
  };

  // The core's clock stands while there is no scheduler, so that no node is blamed for that time.
  absl::Time CoreTime(absl::Time now) const { return now - core_.time_away(); }
  void Serialize(Snapshot& snapshot);
  void WriteSnapshot();
  void NoteJournalWrite(const absl::Status& status);

  void Apply(const Event& event);
  void OnFrame(const Frame& frame);
  void OnCargo(const Cargo& cargo);
  void OnWritten();
  // Makes the core's effects its own.
  void Collect();
  void Send(const SchedulerEffects::Message& message);
  void KeepUntilWritten(SchedulerEffects& effects);
  Session<Envelope>::Wire WireTo(const std::string& peer);

  Origin origin_;
  SchedulerCore core_;
  std::map<std::string, Peer> peers_;
  int64_t messages_sent_ = 0;
  absl::Time now_ = origin_.started_at;
  absl::Time wall_time_;

  LogCount lines_;
  std::deque<UnwrittenLine> unwritten_lines_;
  std::optional<int> unwritten_cut_;
  std::vector<Figures> unwritten_epochs_;
  std::deque<SchedulerEffects::Scalars> unwritten_scalars_;
  bool has_unwritten_ = false;

  // Not in snapshots.
  Effects effects_;
  Journal* journal_ = nullptr;
  size_t least_bytes_ = 0;
  int64_t room_for_events_ = 0;
  bool is_journal_void_ = false;
  bool has_warned_of_journal_ = false;
};

}  // namespace lockstep
