#include "scheduler/server_group.h"

#include "job/job.h"
#include "protocol/starting_weights.h"

namespace lockstep {

Answers::Answers(const std::vector<const Member*>& servers, uint32_t generation)
    : generation_(generation) {
  for (const Member* server : servers) owed_.insert(server->rank);
}

bool Answers::Take(const Member& server, const proto::Versions& versions) {
  if (versions.generation() != generation_ || owed_.erase(server.rank) == 0) return false;
  if (versions.has_oldest()) oldest_ = std::min(oldest_, versions.oldest());
  newest_ = std::max(newest_, versions.newest());
  return true;
}

void SendSetups(Context& context, const std::vector<const Member*>& servers, proto::Setup& setup) {
  *setup.mutable_job() = context.job;
  setup.set_num_workers(static_cast<int>(context.roster.workers().size()));
  setup.set_generation(++context.generation);
  for (const Member* server : servers)
    (*setup.add_servers() = *server->address).set_rank(server->rank);
  for (int place = 0; place < std::ssize(servers); ++place)
    (*context.Send(servers[place]->peer).mutable_setup() = setup).set_place(place);
}

bool ServerGroup::IsSetUp(const Member& node) const {
  return is_formed() && node.is_present() && node.set_up &&
         node.set_up->generation() == setup_.generation();
}

const Member& ServerGroup::ServerOf(int block) const {
  return *servers_[workload_.layout.ServerOfBlock(block, static_cast<int>(servers_.size()))];
}

void ServerGroup::SendToAll(const proto::Control& message) const {
  for (const Member* server : servers_) context_.Send(server->peer).MergeFrom(message);
}

absl::StatusOr<std::optional<proto::Manifest>> ServerGroup::Form(Incidents& incidents) {
  if (!source_ && !std::exchange(is_opening_, true)) context_.ToDisk(SchedulerEffects::Open());
  std::vector<const Member*> servers;
  std::vector<std::string> coming;
  for (const Member& server : context_.roster.servers()) {
    if (server.is_present() && server.address) {
      servers.push_back(&server);
    } else if (server.is_live()) {
      coming.push_back(server.Name());
    }
  }
  if (servers.empty() && coming.empty()) return TooFewNodes("no server is left");
  if (servers.empty())
    incidents.Wait("no server is left, so the job waits for " + ListOfNames(coming));
  if (!source_ || servers.empty() || (!coming.empty() && context_.now < form_by_))
    return std::nullopt;
  servers_ = std::move(servers);
  SetUpServers();
  return source_->manifest;
}

void ServerGroup::SetUpServers() {
  const Layout& layout = workload_.layout;
  setup_.Clear();
  setup_.set_kind(workload_.model.kind());
  *setup_.mutable_fields() = workload_.model.fields();
  *setup_.mutable_tensors() = layout.tensors();
  setup_.set_step(source_->manifest.step());
  // A resumed job may report other metrics, and they come first.
  const auto& skipped = source_->manifest.skipped_updates();
  for (int from_end = layout.tensors().size(); from_end > 0; --from_end)
    setup_.add_skipped_updates(from_end <= skipped.size() ? skipped[skipped.size() - from_end] : 0);
  SendSetups(context_, servers_, setup_);
  // Servers draw a table themselves, unless it is stored.
  const bool has_rows = std::any_of(
      layout.tensors().begin() + layout.tables().begin, layout.tensors().end(),
      [&](const proto::TensorSpec& table) { return source_->tensors.contains(table.name()); });
  loading_ = std::make_shared<const Checkpoint>(*source_);
  window_ =
      BlockWindow(has_rows ? layout.num_blocks() : static_cast<int>(layout.frozen_blocks().end));
}

const Checkpoint& ServerGroup::OnOpened(const FoundCheckpoint& found) {
  for (const std::string& warning : found.warnings) context_.Warn(warning);
  is_opening_ = false;
  // A script may have replaced the origin with a later checkpoint of the same step.
  const bool is_later =
      found.checkpoint.ok() &&
      found.checkpoint->manifest.step() >=
          origin_.manifest.step() + (found.checkpoint->manifest.has_script_state() ? 0 : 1);
  source_ = is_later ? *found.checkpoint : origin_;
  return *source_;
}

void ServerGroup::Advance() {
  if (!std::ranges::all_of(servers_, [&](const Member* server) { return IsSetUp(*server); }))
    return;
  bool awaits_worker = false;
  for (const Member& worker : context_.roster.workers()) {
    // A job that has begun does not wait for a worker that is only starting.
    awaits_worker |= !IsSetUp(worker) &&
                     (has_been_ready_ ? worker.is_present() && worker.set_up : worker.is_live());
    if (!worker.is_present() || !worker.ready ||
        std::exchange(setups_sent_[worker], setup_.generation()) == setup_.generation())
      continue;
    const std::vector<int> gpus = context_.roster.GpusOf(worker, context_.job);
    proto::Setup& setup = *context_.Send(worker.peer).mutable_setup() = setup_;
    setup.mutable_gpus()->Assign(gpus.begin(), gpus.end());
    setup.set_data_threads(
        DataThreads(context_.job, context_.roster.CoresOf(worker), setup.gpus_size()));
  }
  while (const std::optional<int> block = window_.Next()) Load(*block);
  if (window_.done()) {
    source_.reset();
    loading_.reset();
  }
  if (window_.done() && !awaits_worker) is_ready_ = has_been_ready_ = true;
}

void ServerGroup::Load(int block) {
  const Layout& layout = workload_.layout;
  const auto name_of = [&](const Layout::Part& part) {
    return layout.tensors()[part.tensor].name();
  };
  const auto is_stored = [&](const Layout::Part& part) {
    return loading_->tensors.contains(name_of(part));
  };
  if (std::ranges::none_of(layout.PartsOf(block), is_stored)) {
    proto::Block& load = *context_.Send(ServerOf(block).peer).mutable_load();
    load.set_number(block);
    load.set_generation(setup_.generation());
    load.set_is_drawn(true);
    return;
  }
  int moments = setup_.step() > 0 ? moments_ : 0;
  while (moments > 0 && !layout.IsChunk(block) &&
         !loading_->tensors.contains(MomentName(name_of(layout.PartsOf(block).back()), moments)))
    --moments;
  context_.ToDisk(SchedulerEffects::Read{
      setup_.generation(), block, loading_,
      [layout = layout_, block, seed = context_.job.seed(), moments](const StoredTensors& tensors) {
        return Bytes::Own(StartingBlock(*layout, block, seed, tensors, moments));
      }});
}

void ServerGroup::OnRead(const BytesRead& read) {
  if (!is_formed() || read.generation != setup_.generation()) return;
  proto::Block& load = *context_.Send(ServerOf(read.number).peer, read.bytes).mutable_load();
  load.set_number(read.number);
  load.set_generation(read.generation);
}

void ServerGroup::RepeatLostWork() {
  if (is_opening_) context_.ToDisk(SchedulerEffects::Open());
  for (const int block : window_.in_flight()) {
    if (is_formed() && loading_) Load(block);
  }
}

bool ServerGroup::OnGone(const Member& server) {
  // A restart is worth a short wait, since each server carries a share of the traffic.
  constexpr absl::Duration kWaitForServer = absl::Milliseconds(1500);
  if (is_formed() && std::ranges::count(servers_, &server) == 0) return false;
  Dissolve();
  form_by_ = context_.now + kWaitForServer;
  return true;
}

void ServerGroup::Dissolve() {
  if (is_formed()) source_.reset();
  servers_.clear();
  is_ready_ = false;
}

}  // namespace lockstep
