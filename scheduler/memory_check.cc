#include "scheduler/memory_check.h"

#include <map>

#include "base/text.h"
#include "job/job.h"

namespace lockstep {

absl::Status CheckMemory(const Roster& roster, const proto::Job& job, const Layout& layout) {
  struct Pool {
    int64_t needed = 0;
    int workers = 0;
    std::vector<std::string> nodes;
  };
  const int64_t model = layout.total_values() * static_cast<int64_t>(sizeof(float));
  const int64_t frozen = layout.frozen_values() * static_cast<int64_t>(sizeof(float));
  // Two versions of the weights, and the optimizer's state.
  const int64_t of_servers = (2 + NumMoments(job)) * model + frozen;
  const auto need_of = [&](const Member& node) -> int64_t {
    if (node.role == proto::SERVER) return of_servers / std::ssize(roster.servers());
    // Gradients on their way out; and without a GPU, the weights and the gradients in the making.
    return node.ready && node.ready->gpu_ids().empty() ? 3 * model + frozen : model;
  };
  std::map<std::string, Pool> pools;
  int64_t of_worker = 0;
  for (const Member& node : roster.nodes()) {
    if (node.role == proto::WORKER) of_worker = std::max(of_worker, need_of(node));
    for (const proto::MemoryLimit& limit : node.registration.memory_limits()) {
      Pool& pool = pools[limit.pool()];
      // A worker without a slice stands by, and fills nothing.
      if (node.role == proto::WORKER && ++pool.workers > job.slices()) continue;
      pool.needed += need_of(node);
      pool.nodes.push_back(node.Name());
    }
  }
  for (const Member& node : roster.nodes()) {
    for (const proto::MemoryLimit& limit : node.registration.memory_limits()) {
      const Pool& pool = pools[limit.pool()];
      if (pool.needed <= limit.bytes()) continue;
      return BadInput("the model does not fit the memory of ", node.host, ": at least ",
                      BytesText(pool.needed), " is needed for ", ListOfNames(pool.nodes),
                      limit.is_cgroup() ? ", and the cgroup's limit is " : ", and the host has ",
                      BytesText(limit.bytes()), ". A worker takes ", BytesText(of_worker),
                      " besides its activations, and the servers share ", BytesText(of_servers),
                      "; ", limit.is_cgroup() ? "raise the limit, " : "",
                      "run fewer workers on a host, spread the servers over more hosts, or make "
                      "the model smaller");
    }
  }
  return absl::OkStatus();
}

}  // namespace lockstep
