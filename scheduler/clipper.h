#pragma once

#include <cmath>
#include <map>
#include <optional>
#include <set>

#include "proto/control.pb.h"
#include "scheduler/snapshot.h"

namespace lockstep {

// Turns the servers' squared norms of one step into the scale that --clip_norm asks for.
class Clipper {
 public:
  // The scale, once all of `num_servers` have reported.
  std::optional<proto::ClipScale> Add(int server, const proto::SquaredNorms& norms,
                                      size_t num_servers, double limit) {
    for (int i = 0; i < std::min(norms.norms_size(), norms.blocks_size()); ++i)
      norms_[norms.blocks(i)] = norms.norms(i);
    servers_.insert(server);
    if (servers_.size() < num_servers) return std::nullopt;
    double total = 0;
    for (const auto& [block, norm] : norms_) total += norm;
    *this = {};
    proto::ClipScale clip;
    clip.set_step(norms.step());
    clip.set_scale(
        static_cast<float>(std::min(1.0, limit / (std::sqrt(total) + 1e-6))));  // As PyTorch does.
    return clip;
  }

  void Serialize(Snapshot& snapshot) { snapshot(servers_, norms_); }

 private:
  std::set<int> servers_;
  std::map<int, double> norms_;  // By block, the order in which they add up.
};

}  // namespace lockstep
