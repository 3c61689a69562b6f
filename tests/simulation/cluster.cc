#include "tests/simulation/cluster.h"

#include "job/job.h"
#include "job/resume.h"
#include "kvstore/starting_weights.h"
#include "tests/support/fixtures.h"

namespace lockstep {
namespace {

using proto::Control;
using proto::Exchange;

constexpr absl::Duration kBeat = absl::Milliseconds(250);

std::string NameOf(proto::Role role, int rank) {
  return absl::StrCat(role == proto::WORKER   ? "worker "
                      : role == proto::SERVER ? "server "
                                              : "launcher ",
                      rank);
}

proto::Job JobFor(const SimulatedCluster::Options& options) {
  if (options.resume) {
    proto::Job job = options.resume->checkpoints.rbegin()->second.manifest.job();
    job.set_resume(true);
    return job;
  }
  return JobOf(
      (options.shards.size() > 1 ? "--data_train={rank} " : "--data_train=all ") + options.flags,
      options.workers);
}

}  // namespace

SimulatedCluster::SimulatedCluster(Options options)
    : disk(options.resume.value_or(Disk())),
      options_(std::move(options)),
      layout_(SimulatedLayout(options_.has_table)),
      network_(options_.seed, options_.wire_fault_rate),
      scheduler_process_(network_.NewProcess()),
      scheduler_(JobFor(options_), options_.workers, options_.servers,
                 {.resumed = options_.resume ? std::optional(disk.checkpoints.rbegin()->second)
                                             : std::nullopt},
                 network_.now()) {
  Start(proto::LAUNCHER, launchers_++, 0);
  Tick();
}

void SimulatedCluster::RunFor(absl::Duration time) {
  for (const absl::Time end = network_.now() + time; network_.now() < end && Step();) {
  }
}

SimulatedCluster::Node& SimulatedCluster::Start(proto::Role role, int rank, int restarts,
                                                int new_workers) {
  const size_t index = nodes_.size();
  Node& node = nodes_.emplace_back(role, rank, restarts, absl::StrCat("process ", index),
                                   network_.NewProcess());
  by_name_[NameOf(role, rank)] = by_name_[node.peer] = &node;
  node.new_workers = new_workers;
  node.uplink = network_.Connect(node.process, scheduler_process_);
  node.uplink->handler = [this, &node](const auto& message) {
    OnControl(node, std::get<Control>(message.header), message.payload);
  };
  node.uplink->other->handler = [this, &node](const auto& message) {
    SendToScheduler(node.peer, std::get<Control>(message.header), message.payload);
  };
  if (role == proto::WORKER) {
    node.worker = std::make_unique<SimulatedWorker>(
        SimulatedWorker::World{network_, layout_, options_.shards, options_.val_samples,
                               options_.shards_are_private, options_.credit_rounds,
                               [this, &node](const Control& message) { Tell(node, message); },
                               [this, index](const proto::Setup& setup, int place) {
                                 return ConnectToServer(index, setup, place);
                               }},
        node.process);
  }
  Control message;
  message.mutable_registration()->set_role(role);
  message.mutable_registration()->set_rank(rank);
  if (new_workers > 0) message.mutable_registration()->set_new_workers(new_workers);
  network_.After(role == proto::LAUNCHER ? absl::ZeroDuration() : network_.Delay(absl::Seconds(1)),
                 node.process, [this, &node, message] {
                   Tell(node, message);
                   Beat(node);
                 });
  return node;
}

SimulatedCluster::Node* SimulatedCluster::Find(const std::string& name) {
  const auto entry = by_name_.find(name);
  return entry == by_name_.end() || entry->second->process->is_dead ? nullptr : entry->second;
}

void SimulatedCluster::Tell(const Node& node, Control message, const Bytes& payload) {
  network_.Send(node.uplink, {std::move(message), payload});
}

void SimulatedCluster::Beat(Node& node) {
  Control message;
  ServerEffects effects;
  *message.mutable_heartbeat() = node.worker   ? node.worker->Progress()
                                 : node.server ? node.server->Progress(effects)
                                               : proto::Heartbeat();
  CarryOut(node, effects);
  Tell(node, message);
  network_.After(kBeat, node.process, [this, &node] { Beat(node); });
}

void SimulatedCluster::Tick() {
  Drive([&](SchedulerEffects& effects) { scheduler_.OnTick(network_.now(), effects); });
  network_.After(kBeat, scheduler_process_, [this] { Tick(); });
}

void SimulatedCluster::Exit(Node& node) {
  node.process->is_dead = true;
  Control message;
  proto::NodeExited& exit = *message.mutable_node_exited();
  exit.set_role(node.role);
  exit.set_rank(node.rank);
  exit.set_restarts(node.restarts);
  exit.mutable_outcome()->set_exit_status(1);
  exit.mutable_outcome()->set_reason("was killed");
  if (node.role != proto::LAUNCHER) Tell(nodes_[0], message);
}

void SimulatedCluster::Kill(const std::string& node) {
  if (Node* found = Find(node)) Exit(*found);
}

void SimulatedCluster::Pause(const std::string& node, absl::Duration time) {
  if (Node* found = Find(node)) found->process->paused_until = network_.now() + time;
}

void SimulatedCluster::Stick(const std::string& worker) {
  if (Node* found = Find(worker)) found->worker->is_stuck = true;
}

void SimulatedCluster::Join(int workers) { Start(proto::LAUNCHER, launchers_++, 0, workers); }

void SimulatedCluster::Interrupt() {
  Drive([&](SchedulerEffects& effects) {
    scheduler_.Interrupt(130, "interrupted", network_.now(), effects);
  });
}

void SimulatedCluster::OnControl(Node& node, const Control& message, const Bytes& payload) {
  if (message.has_stop()) {
    Exit(node);
  } else if (node.role == proto::LAUNCHER) {
    OnLauncherMessage(node, message);
  } else if (node.worker) {
    node.worker->OnControl(message);
  } else if (!message.has_heartbeat()) {
    OnServerControl(node, message, payload);
  }
}

// A node that has been replaced is left running, so that it can wake up and try its luck.
void SimulatedCluster::OnLauncherMessage(const Node& launcher, const Control& message) {
  if (const proto::Replace& replace = message.replace(); replace.restart() > 0)
    Start(replace.role(), replace.rank(), replace.restart());
  if (!message.has_welcome()) return;
  const bool joins = launcher.rank > 0;
  for (int i = 0; i < (joins ? launcher.new_workers : options_.workers + options_.servers); ++i) {
    const proto::Role role = joins || i < options_.workers ? proto::WORKER : proto::SERVER;
    const int rank = role == proto::SERVER ? i - options_.workers : message.welcome().rank() + i;
    if (!options_.absent.contains(NameOf(role, rank))) Start(role, rank, 0);
  }
}

void SimulatedCluster::OnServerControl(Node& node, const Control& message, const Bytes& payload) {
  ServerEffects effects;
  if (message.has_welcome()) {
    effects.Tell().mutable_listening()->set_host(node.peer);
  } else if (const proto::Setup& setup = message.setup(); message.has_setup()) {
    const auto weights = std::make_shared<std::vector<float>>(
        Store::ValuesNeeded(layout_, setup.place(), setup.servers_size()));
    node.server =
        std::make_unique<ServerCore>(setup, *Store::Make(setup, layout_, *weights),
                                     Bytes(weights->data(), 4 * weights->size(), weights));
    node.setup_generation = setup.generation();
    node.workers.clear();
    effects.Tell().mutable_set_up()->set_generation(setup.generation());
  } else if (node.server) {
    if (message.has_plan()) node.open_chunks.clear();
    node.server->OnControl(message, payload, network_.now(), effects);
  }
  CarryOut(node, effects);
}

// It does what a server's port does, except that it fences nobody off: the core must not need that.
SimulatedNetwork::End* SimulatedCluster::ConnectToServer(size_t worker, const proto::Setup& setup,
                                                         int place) {
  Node& from = nodes_[worker];
  Node& server = *by_name_.at(setup.servers(place).host());
  End* end = network_.Connect(from.process, server.process);
  const uint32_t generation = from.setup_generation = setup.generation();
  if (server.setup_generation == generation)
    server.workers[from.rank] = std::max(server.workers[from.rank], {worker, end->other});
  end->handler = [&from, place, generation](const auto& message) {
    if (from.setup_generation == generation)
      from.worker->OnExchange(place, std::get<Exchange>(message.header), message.payload);
  };
  end->other->handler = [this, &from, &server, generation](const auto& message) {
    if (server.setup_generation == generation)
      OnServerExchange(server, from.rank, std::get<Exchange>(message.header), message.payload);
  };
  return end;
}

void SimulatedCluster::OnServerExchange(Node& node, int worker, const Exchange& message,
                                        const Bytes& payload) {
  ServerEffects effects;
  node.server->OnExchange({worker}, message, payload, network_.now(), effects);
  if (message.has_push()) node.open_chunks.insert(message.push().chunk());
  most_rounds_held = std::max(most_rounds_held, static_cast<int>(node.open_chunks.size()));
  if (message.has_push() && !effects.to_workers.empty())
    node.open_chunks.erase(message.push().chunk());
  CarryOut(node, effects);
}

void SimulatedCluster::CarryOut(Node& server, const ServerEffects& effects) {
  for (const auto& [message, payload] : effects.to_scheduler) Tell(server, message, payload);
  for (const auto& [rank, message, payload] : effects.to_workers) {
    if (server.workers.contains(rank))
      network_.Send(server.workers[rank].second, {message, payload});
  }
}

void SimulatedCluster::SendToScheduler(const std::string& node, Control message,
                                       const Bytes& payload) {
  if (!message.has_protocol_version()) message.set_protocol_version(kProtocolVersion);
  Drive([&](SchedulerEffects& effects) {
    scheduler_.OnMessage(by_name_.contains(node) ? by_name_[node]->peer : node, message, payload,
                         network_.now(), effects);
  });
}

void SimulatedCluster::SendToServer(int server, int worker,
                                    const SimulatedNetwork::Message& message) {
  Node* node = Find(NameOf(proto::SERVER, server));
  if (node == nullptr || node->server == nullptr) return;
  if (const auto* control = std::get_if<Control>(&message.header)) {
    if (!control->has_setup()) OnServerControl(*node, *control, message.payload);
  } else {
    OnServerExchange(*node, worker, std::get<Exchange>(message.header), message.payload);
  }
}

void SimulatedCluster::SendToWorker(int rank, int server, const Exchange& message,
                                    const Bytes& payload) {
  if (Node* node = Find(NameOf(proto::WORKER, rank)))
    node->worker->OnExchange(server, message, payload);
}

void SimulatedCluster::Drive(const std::function<void(SchedulerEffects&)>& event) {
  SchedulerEffects effects;
  event(effects);
  for (const auto& line : effects.lines)
    absl::StrAppend(&log, absl::FormatDuration(network_.now() - absl::Time()), " ", line.text,
                    "\n");
  if (effects.resumes_at_epoch)
    disk.epochs.resize(std::min<size_t>(disk.epochs.size(), *effects.resumes_at_epoch));
  disk.epochs.insert(disk.epochs.end(), effects.epochs.begin(), effects.epochs.end());
  for (const SchedulerEffects::DiskWork& work : effects.disk) DoOnDisk(work);
  for (const auto& [peer, message, payload] : effects.messages) {
    if (by_name_.contains(peer)) {
      network_.Send(by_name_[peer]->uplink->other, {message, payload});
    } else if (message.has_stop()) {
      absl::StrAppend(&log, "(to ", peer, ": ", message.stop().reason(), ")\n");
    }
  }
}

void SimulatedCluster::DoOnDisk(const SchedulerEffects::DiskWork& work) {
  const absl::Duration delay = network_.Delay(absl::Seconds(1));
  if (std::holds_alternative<SchedulerEffects::Begin>(work)) {
    unsaved_.clear();
  } else if (const auto* write = std::get_if<SchedulerEffects::Write>(&work)) {
    if (write->block >= layout_.num_blocks()) return;  // A fuzzer has made up another model.
    const int64_t size = layout_.BlockValues(write->block);
    for (const Layout::Part& part : layout_.PartsOf(write->block)) {
      const proto::TensorSpec& spec = layout_.tensors()[part.tensor];
      for (int array = 0; array < std::ssize(write->values.floats()) / size &&
                          spec.kind() != proto::TensorSpec::METRIC;
           ++array) {
        std::vector<float>& values =
            unsaved_[array == 0 ? spec.name() : MomentName(spec.name(), array)];
        values.resize(NumValues(spec.shape()));
        std::copy_n(&write->values.floats()[array * size + part.in_chunk], part.size,
                    &values[part.in_tensor]);
      }
    }
  } else if (const auto* commit = std::get_if<SchedulerEffects::Commit>(&work)) {
    network_.After(delay, nullptr, [this, commit = *commit] {
      Checkpoint checkpoint = {commit.manifest};
      for (auto& [name, values] : std::exchange(unsaved_, {})) {
        const auto& shape = layout_.tensors()[name.starts_with("w") ? 2 : 3].shape();
        checkpoint.tensors[name] = {
            {shape.begin(), shape.end()}, {}, Bytes::Own(std::move(values))};
        if (commit.is_result) disk.model += checkpoint.tensors[name].bytes.view();
      }
      if (!disk.is_full) disk.checkpoints[commit.manifest.step()] = std::move(checkpoint);
      Drive([&](SchedulerEffects& effects) {
        scheduler_.OnSaved({disk.is_full ? Failure("the disk is full") : absl::OkStatus()},
                           network_.now(), effects);
      });
    });
  } else {
    network_.After(delay, nullptr, [this] {
      FoundCheckpoint found = {Failure("there is none")};
      if (!disk.checkpoints.empty()) found.checkpoint = disk.checkpoints.rbegin()->second;
      Drive([&](SchedulerEffects& effects) {
        scheduler_.OnOpened(std::move(found), network_.now(), effects);
      });
    });
  }
}

int64_t SimulatedCluster::dropped_by_servers() {
  int64_t dropped = 0;
  ServerEffects ignored;
  for (const Node& node : nodes_)
    dropped += node.server ? node.server->Progress(ignored).dropped_messages() : 0;
  return dropped;
}

}  // namespace lockstep
