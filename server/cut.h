#pragma once

#include <functional>
#include <map>
#include <set>
#include <vector>

#include "server/model_share.h"

namespace lockstep {

// A server's part in checkpoints: it holds training at a step until all servers know the cut, and
// then keeps each block as it was at the cut until the scheduler has fetched it.
class CutKeeper {
 public:
  // The job has `step` steps behind it. `model` must outlive the keeper.
  CutKeeper(ModelShare& model, int moments, int64_t period, int64_t step)
      : model_(model), moments_(moments), period_(period), last_cut_(step) {}

  // Whether `chunk` may move on from `version`. If it does, call BeforeUpdate first.
  bool Allows(int chunk, int64_t version) const;
  void BeforeUpdate(int chunk, int64_t version);

  void HoldAt(int64_t version) { hold_ = version; }
  // It takes the place of one that has not been fetched whole.
  void Make(const proto::Cut& cut);
  // Whether the scheduler must hear at once that `version` is reached.
  bool IsHeldAt(int64_t version) const;

  // False for a block that the cut does not have.
  bool Request(int block);
  // The requested blocks that have reached the cut.
  std::vector<ModelShare::Copy> TakeReady(const std::function<int64_t(int chunk)>& version_of);

 private:
  ModelShare& model_;
  const int moments_;
  const int64_t period_;
  int64_t last_cut_;
  uint32_t generation_ = 0;  // Of that cut.
  int64_t hold_ = INT64_MAX;
  std::set<int> unfetched_;
  std::set<int> requested_;
  std::map<int, ModelShare::Copy> kept_;
  int64_t kept_bytes_ = 0;
};

}  // namespace lockstep
