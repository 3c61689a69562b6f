// --keep_best and --patience. The best epoch so far is among the tallies, so checkpoints have it.

#pragma once

#include "base/text.h"
#include "proto/checkpoint.pb.h"
#include "protocol/layout.h"

namespace lockstep {

// Fails unless the job's epochs will have the figure of --keep_best.
absl::Status CheckDecidingFigure(const proto::Job& job, const Layout& layout, bool validates);

// `figures` are those of the epoch that has just ended.
void UpdateBest(const proto::Job& job, int epoch, const Figures& figures, proto::Tallies& tallies);

// Whether the weights are those of the best epoch's end.
inline bool IsAtBest(const proto::Tallies& tallies) {
  return tallies.has_best() && tallies.best().step() == tallies.whole_job().steps();
}

inline bool IsOutOfPatience(const proto::Job& job, const proto::Tallies& tallies, int epochs_done) {
  return job.patience() > 0 && tallies.has_best() &&
         epochs_done - 1 - tallies.best().epoch() >= job.patience();
}

}  // namespace lockstep
