#pragma once

#include <map>
#include <optional>
#include <set>

#include "proto/control.pb.h"
#include "scheduler/snapshot.h"

namespace lockstep {

// Finds a worker that the others wait for in step after step.
class StragglerWatch {
 public:
  struct Finding {
    int worker = 0;
    int64_t steps_last = 0;  // It was last in this many steps
    int64_t steps = 0;       // of this many,
    double time_share = 0;   // and the median worker spent this share of the time waiting for it.
  };

  // Reports each worker once at most.
  std::optional<Finding> Add(const proto::StepReport& report);

  void Serialize(Snapshot& snapshot) { snapshot(steps_, seconds_, late_, named_); }

 private:
  struct Lateness {
    void Serialize(Snapshot& snapshot) { snapshot(steps, seconds); }

    int64_t steps = 0;
    double seconds = 0;
  };

  int64_t steps_ = 0;
  double seconds_ = 0;
  std::map<int, Lateness> late_;
  std::set<int> named_;
};

}  // namespace lockstep
