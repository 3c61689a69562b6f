#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "scheduler/context.h"

namespace lockstep {

// Makes one line of the log of each loss and each arrival: what happened, what was done, and what
// it cost. The line waits until that is known, unless the job has to wait for long.
class Incidents {
 public:
  // `context` must outlive it.
  explicit Incidents(Context& context) : context_(context) {}

  // `what` is such as "worker 1 on b was lost (...)".
  void NoteLoss(std::string what, const Member& node, int64_t slices);
  void NoteArrival(const Member& worker) { arrivals_[worker.rank] = {&worker}; }
  // Slices have just been shared out among the `able` workers. A worker that arrives after that is
  // not in the plan, so its line waits for the next one.
  void NoteAssignment(absl::FunctionRef<bool(const Member&)> able);
  void NoteRollback(int64_t from_step, int64_t to_step, int64_t servers);
  // Servers that held nothing have formed a new group.
  void NoteRegrouping(int64_t servers);

  // Logs a worker's warning, unless another worker has given the same.
  void PassOnWarning(const Member& worker, const std::string& text);

  // The job cannot go on until `what`.
  void Wait(const std::string& what);
  // Work goes on under `plan`.
  void Resolve(const proto::Plan& plan);
  // Says what the training plan `plan` has for the workers that have arrived, and `from` when on.
  void ReportArrivals(const proto::Plan& plan, std::string_view from);
  // Logs the losses that are still unresolved when the job ends.
  void Flush();

  void Serialize(Snapshot& snapshot) { snapshot(losses_, arrivals_, rollback_, warnings_); }

 private:
  struct Loss {
    void Serialize(Snapshot& snapshot) { snapshot(what, node, slices, time, is_logged); }

    std::string what;
    const Member* node = nullptr;
    int64_t slices = 0;
    absl::Time time;
    bool is_logged = false;
  };

  struct Arrival {
    void Serialize(Snapshot& snapshot) { snapshot(worker, was_considered); }

    const Member* worker = nullptr;
    bool was_considered = false;  // By the latest assignment of slices.
  };

  Context& context_;
  std::vector<Loss> losses_;
  std::map<int, Arrival> arrivals_;  // By rank.
  std::string rollback_;
  std::set<std::string> warnings_;
};

}  // namespace lockstep
