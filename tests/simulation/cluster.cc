#include "tests/simulation/cluster.h"

#include "job/job.h"
#include "protocol/cargo.h"
#include "server/services.h"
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

std::string PeerOf(int process) { return absl::StrCat("process ", process); }

proto::Job JobFor(const SimulatedCluster::Options& options) {
  if (options.resumed) {
    proto::Job job = options.resumed->manifest.job();
    job.set_resume(true);
    return job;
  }
  const bool has_shards =
      options.workload.kind == proto::Ready::NATIVE && options.workload.shards.size() > 1;
  // Within one process, memory can be shared without the system's help.
  return JobOf(absl::StrCat("--transport=tcp --out=", SimulatedCluster::kRunFolder,
                            " --data_train=", has_shards ? "{rank} " : "all ", options.flags),
               options.workers);
}

}  // namespace

SimulatedCluster::SimulatedCluster(Options options)
    : options_(std::move(options)),
      job_(JobFor(options_)),
      layout_(LayoutOf(options_.workload)),
      invariants_(layout_, Staleness(job_), options_.history),
      network_(options_.seed, options_.wire_fault_rate),
      scheduler_(
          {network_, disk(), invariants_, log, options_.has_slow_disk, options_.keeps_journal},
          std::make_unique<DurableCore>(
              DurableCore::Origin{job_, options_.workers, options_.servers}, job_,
              JobFiles{.resumed = options_.resumed})) {
  Start(proto::LAUNCHER, launchers_++, 0);
}

void SimulatedCluster::RunFor(absl::Duration time) {
  for (const absl::Time end = network_.now() + time; network_.now() < end && Step();) {
  }
}

void SimulatedCluster::Start(proto::Role role, int rank, int restarts, int new_workers) {
  const auto number = static_cast<int>(nodes_.size());
  Node& node = nodes_.emplace_back(role, rank, restarts, number, network_.NewProcess());
  by_name_[NameOf(role, rank)] = by_name_[PeerOf(number)] = &node;
  node.new_workers = new_workers;
  node.uplink = scheduler_.Connect(node.process, PeerOf(number));
  node.uplink->handler = [this, &node](const auto& message) {
    OnControl(node, std::get<Control>(message.header), message.payload);
  };
  if (role == proto::WORKER) node.worker = NewWorker(node);
  Control message;
  message.mutable_registration()->set_role(role);
  message.mutable_registration()->set_rank(rank);
  if (new_workers > 0) message.mutable_registration()->set_new_workers(new_workers);
  network_.After(role == proto::LAUNCHER ? absl::ZeroDuration() : network_.Delay(absl::Seconds(1)),
                 node.process, [this, &node, message] {
                   Tell(node, message);
                   Beat(node);
                 });
}

std::unique_ptr<WorkerProcess> SimulatedCluster::NewWorker(Node& node) {
  WorkerProcess::Host host = {network_, node.process, options_.credit_rounds};
  host.tell = [this, &node](Control message, const Bytes& payload) {
    Tell(node, std::move(message), payload);
  };
  host.connect = std::bind_front(&SimulatedCluster::ConnectToServer, this, std::ref(node));
  host.observe = [this, &node](const Exchange& message) {
    invariants_.OnWorkerSends(node.rank, message);
  };
  host.exit = [this, &node](const absl::Status& status) {
    invariants_.Require(status.ok() || absl::IsCancelled(status), "no program fails, but worker ",
                        node.rank, ": ", status.message());
    Exit(node, ExitStatusFor(status), /*by_itself=*/true);
  };
  return std::make_unique<WorkerProcess>(std::move(host), [this](WorkerProcess& process) {
    return RunProgram(options_.workload, layout_, process);
  });
}

SimulatedCluster::Node* SimulatedCluster::Find(const std::string& name) {
  const auto entry = by_name_.find(name);
  return entry == by_name_.end() || entry->second->process->is_dead ? nullptr : entry->second;
}

void SimulatedCluster::Tell(const Node& node, Control message, const Bytes& payload) {
  End* end = IsCargo(message) && node.cargo != nullptr ? node.cargo : node.uplink;
  network_.Send(end, {std::move(message), payload});
}

void SimulatedCluster::Beat(Node& node) {
  Control message;
  *message.mutable_heartbeat() = node.worker    ? node.worker->Beat()
                                 : node.service ? node.service->Progress()
                                                : proto::Heartbeat();
  message.mutable_heartbeat()->set_got_sigterm(node.got_sigterm);
  invariants_.Require(message.heartbeat().dropped_messages() == 0, NameOf(node.role, node.rank),
                      " gets no message that makes no sense");
  if (node.service) CarryOut(node);
  if (!node.process->is_dead) Tell(node, message);
  network_.After(kBeat, node.process, [this, &node] { Beat(node); });
}

void SimulatedCluster::Exit(Node& node, int status, bool by_itself) {
  node.process->is_dead = true;
  Control message;
  proto::NodeExited& exit = *message.mutable_node_exited();
  exit.set_role(node.role);
  exit.set_rank(node.rank);
  exit.set_restarts(node.restarts);
  exit.set_by_itself(by_itself);
  *exit.mutable_outcome() =
      OutcomeOf(status, by_itself ? absl::StrCat("exited with status ", status) : "was killed");
  if (node.role == proto::LAUNCHER) return;
  Tell(nodes_[0], message);
  // The scheduler may see the connection close before it hears from the launcher.
  network_.After(network_.Delay(absl::Seconds(1)), nullptr,
                 [this, &node] { scheduler_.On(DurableCore::PeerGone{PeerOf(node.number)}); });
}

bool SimulatedCluster::Kill(const std::string& node) {
  Node* found = Find(node);
  if (found != nullptr) Exit(*found, kExitFailed, /*by_itself=*/false);
  return found != nullptr;
}

bool SimulatedCluster::Pause(const std::string& node, absl::Duration time) {
  Node* found = Find(node);
  if (found != nullptr) found->process->paused_until = network_.now() + time;
  return found != nullptr;
}

bool SimulatedCluster::Stick(const std::string& worker) {
  Node* found = Find(worker);
  if (found != nullptr) found->worker->is_stuck = true;
  return found != nullptr;
}

bool SimulatedCluster::Terminate(const std::string& node) {
  Node* found = Find(node);
  if (found != nullptr) found->got_sigterm = true;
  return found != nullptr;
}

void SimulatedCluster::Join(int workers) { Start(proto::LAUNCHER, launchers_++, 0, workers); }

void SimulatedCluster::Interrupt() { scheduler_.On(OutcomeOf(130, "interrupted")); }

void SimulatedCluster::CutPower(std::mt19937_64& random) {
  scheduler_.AbandonDiskWork(static_cast<int>(random() % 20));
  disk().files.CutPower(random);
  disk().files.fails = [] { return true; };
}

void SimulatedCluster::ConnectCargo(Node& node, const proto::CargoPort& where) {
  End* end = node.cargo = scheduler_.ConnectCargo(node.process, PeerOf(node.number), where);
  end->handler = [this, &node, end](const auto& message) {
    if (node.cargo == end) OnControl(node, std::get<Control>(message.header), message.payload);
  };
}

void SimulatedCluster::OnControl(Node& node, const Control& message, const Bytes& payload) {
  if (message.has_cargo_port()) {
    ConnectCargo(node, message.cargo_port());
  } else if (node.worker) {
    Control instruction = message;
    if (message.has_piece()) instruction.mutable_piece()->set_data(payload.view());
    node.worker->OnControl(instruction);
  } else if (message.has_stop()) {
    Exit(node, message.stop().exit_status(), /*by_itself=*/true);
  } else if (node.role == proto::LAUNCHER) {
    OnLauncherMessage(node, message);
  } else if (!message.has_heartbeat()) {
    OnServerControl(node, message, payload);
  }
}

// A node that has been replaced is left running, so that it can wake up and go on sending.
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
  Control answer;
  if (message.has_welcome()) {
    answer.mutable_listening()->set_host(PeerOf(node.number));
    Tell(node, answer);
  } else if (const proto::Setup& setup = message.setup(); message.has_setup()) {
    node.service = *MakeService(setup);
    node.setup_generation = setup.generation();
    node.workers.clear();
    answer.mutable_set_up()->set_generation(setup.generation());
    Tell(node, answer);
  } else if (node.service) {
    if (message.has_plan()) invariants_.OnServerTakesPlan(node.number);
    node.service->OnControl(message, payload, network_.now());
    CarryOut(node);
  }
}

// It does what a server's port does, except that it lets a replaced worker go on pushing: services
// must not need to be fenced off from that.
WorkerProcess::Server SimulatedCluster::ConnectToServer(Node& from, const proto::Setup& setup,
                                                        int place, const Bytes& memory) {
  Node& server = *by_name_.at(setup.servers(place).host());
  End* end = network_.Connect(from.process, server.process);
  const uint32_t generation = from.setup_generation = setup.generation();
  const bool is_current = server.setup_generation == generation;
  const bool shares =
      is_current && job_.kv_store() != "dist_async" && network_.Chance(options_.sharing_rate);
  if (is_current)
    server.workers[from.rank] = std::max(server.workers[from.rank], {from.number, end->other});
  end->handler = [&from, place, generation](const auto& message) {
    if (from.setup_generation == generation) from.worker->OnExchange(place, message);
  };
  const Service::Sender sender = {from.rank, shares ? memory : Bytes()};
  end->other->handler = [this, &from, &server, sender, generation](const auto& message) {
    if (server.setup_generation != generation) return;
    const auto& header = std::get<Exchange>(message.header);
    if ((header.has_pull() || header.has_row_pull()) &&
        server.workers[from.rank].first != from.number)
      return;
    invariants_.OnServerTakes(server.number, header,
                              options_.sharing_rate > 0 ? 0 : options_.credit_rounds);
    server.service->OnExchange(sender, header, message.payload, network_.now());
    CarryOut(server);
  };
  return {end, shares ? server.service->memory().bytes() : Bytes()};
}

void SimulatedCluster::CarryOut(Node& server) {
  invariants_.OnServerEffects(server.number, server.setup_generation, *server.service);
  ServerEffects effects = std::exchange(server.service->effects, {});
  for (auto& [message, payload] : effects.to_scheduler) Tell(server, std::move(message), payload);
  for (auto& [rank, message, payload] : effects.to_workers) {
    if (server.workers.contains(rank))
      network_.Send(server.workers[rank].second, {std::move(message), payload});
  }
}

void SimulatedCluster::SendToScheduler(const std::string& node, Control message,
                                       const Bytes& payload) {
  if (by_name_.contains(node)) {
    Tell(*by_name_[node], std::move(message), payload);
  } else {
    scheduler_.OnStranger(node, {std::move(message), payload});
  }
}

void SimulatedCluster::SendToServer(int server, int worker,
                                    const SimulatedNetwork::Message& message) {
  Node* node = Find(NameOf(proto::SERVER, server));
  if (node == nullptr || node->service == nullptr) return;
  if (const auto* control = std::get_if<Control>(&message.header)) {
    if (!control->has_setup()) OnServerControl(*node, *control, message.payload);
    return;
  }
  node->service->OnExchange({worker}, std::get<Exchange>(message.header), message.payload,
                            network_.now());
  CarryOut(*node);
}

void SimulatedCluster::SendToWorker(int rank, int server, const Exchange& message,
                                    const Bytes& payload) {
  if (Node* node = Find(NameOf(proto::WORKER, rank)))
    node->worker->OnExchange(server, {message, payload});
}

}  // namespace lockstep
