#pragma once

#include <map>

#include "scheduler/losses.h"

namespace lockstep {

// A node that gets SIGTERM may be the first of many, as when a job is preempted. So it goes on
// until there is a checkpoint, and only then counts as lost. If the whole job is interrupted
// meanwhile, it stays to the end.
class Departures {
 public:
  // Both must outlive it.
  Departures(Context& context, Losses& losses) : context_(context), losses_(losses) {}

  void OnSigterm(const Member& node);
  bool is_empty() const { return notices_.empty(); }
  // Call it on each tick, with the job's status.
  void Check(const proto::JobStatus& status);

  void Serialize(Snapshot& snapshot) { snapshot(notices_); }

 private:
  struct Notice {
    void Serialize(Snapshot& snapshot) { snapshot(node, restarts, time, step); }

    const Member* node = nullptr;
    int restarts = 0;  // Tells the process from later ones in its place.
    absl::Time time;
    std::optional<int64_t> step;  // That the checkpoint must reach.
  };

  Context& context_;
  Losses& losses_;
  std::map<std::pair<proto::Role, int>, Notice> notices_;
};

}  // namespace lockstep
