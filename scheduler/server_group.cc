#include "scheduler/server_group.h"

#include "job/job.h"
#include "kvstore/starting_weights.h"

namespace lockstep {

Answers::Answers(const std::vector<Member*>& servers, uint32_t generation)
    : generation_(generation) {
  for (const Member* server : servers) owed_.insert(server->rank);
}

bool Answers::Take(const Member& server, const proto::Versions& versions) {
  if (versions.generation() != generation_ || owed_.erase(server.rank) == 0) return false;
  if (versions.has_oldest()) oldest_ = std::min(oldest_, versions.oldest());
  newest_ = std::max(newest_, versions.newest());
  return true;
}

void SetUpServers(const std::vector<Member*>& servers, proto::Setup& setup,
                  SchedulerEffects& effects) {
  for (const Member* server : servers)
    (*setup.add_servers() = *server->address).set_rank(server->rank);
  for (int place = 0; place < std::ssize(servers); ++place)
    (*effects.Send(servers[place]->peer).mutable_setup() = setup).set_place(place);
}

ServerGroup::ServerGroup(proto::Setup setup, std::vector<Member*> servers, const Layout& layout,
                         Checkpoint source, SchedulerEffects& effects)
    : setup_(std::move(setup)),
      servers_(std::move(servers)),
      layout_(layout),
      source_(std::move(source)) {
  setup_.set_step(source_.manifest.step());
  // A resumed job may report other metrics, and they come first.
  const auto& skipped = source_.manifest.skipped_updates();
  for (int from_end = layout.tensors().size(); from_end > 0; --from_end)
    setup_.add_skipped_updates(from_end <= skipped.size() ? skipped[skipped.size() - from_end] : 0);
  SetUpServers(servers_, setup_, effects);
  // Servers draw a table themselves.
  const bool has_tables = !layout.tables().empty() &&
                          std::any_of(layout.tensors().begin() + layout.tables().begin,
                                      layout.tensors().end(), [&](const proto::TensorSpec& table) {
                                        return source_.tensors.contains(table.name());
                                      });
  window_ = BlockWindow(has_tables ? layout.num_blocks() : layout.num_chunks());
}

bool ServerGroup::is_set_up() const {
  return std::ranges::all_of(
      servers_, [&](const Member* server) { return server->IsSetUp(setup_.generation()); });
}

void ServerGroup::Load(SchedulerEffects& effects) {
  if (is_loaded()) source_ = {};
  if (!is_set_up()) return;
  const int moments = source_.manifest.step() > 0 ? NumMoments(setup_.job()) : 0;
  while (const std::optional<int> block = window_.Next()) {
    const Bytes values =
        Bytes::Own(StartingBlock(layout_, *block, setup_.job().seed(), source_.tensors, moments));
    effects.Send(ServerOf(*block).peer, values).mutable_load()->set_number(*block);
  }
}

void ServerGroup::SendToAll(const proto::Control& message, SchedulerEffects& effects) const {
  for (const Member* server : servers_) effects.Send(server->peer).MergeFrom(message);
}

}  // namespace lockstep
