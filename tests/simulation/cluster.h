#pragma once

#include <map>
#include <memory>
#include <string>

#include "scheduler/core.h"
#include "server/core.h"
#include "tests/simulation/worker.h"

namespace lockstep {

// The real scheduler, server and client cores, with a launcher and a disk, in one thread. A seed
// decides every delay and every fault of the wires. Nodes are named as in the log: "worker 1".
class SimulatedCluster {
 public:
  // What outlasts the scheduler.
  struct Disk {
    std::map<int64_t, Checkpoint> checkpoints;
    std::vector<Figures> epochs;
    std::string model;  // The bytes of the final weights.
    bool is_full = false;
  };

  struct Options {
    std::string flags;
    int workers = 1;
    int servers = 1;
    std::vector<int64_t> shards;  // One entry for data that all workers read.
    uint64_t seed = 0;
    int credit_rounds = 2;
    int64_t val_samples = 0;
    bool has_table = false;
    bool shards_are_private = false;
    double wire_fault_rate = 0;
    std::set<std::string> absent;  // Never started.
    std::optional<Disk> resume;
  };

  explicit SimulatedCluster(Options options);

  // Returns false once the job has ended.
  bool Step() { return !scheduler_.outcome() && network_.Step(); }
  void RunFor(absl::Duration time = absl::Hours(24));

  // Faults. A node that is not running is left alone.
  void Kill(const std::string& node);
  void Pause(const std::string& node, absl::Duration time);
  void Stick(const std::string& worker);  // Its next step never ends.
  void Join(int workers);
  void Interrupt();

  // For messages that no node would send.
  void SendToScheduler(const std::string& node, proto::Control message, const Bytes& payload = {});
  void SendToServer(int server, int worker, const SimulatedNetwork::Message& message);
  void SendToWorker(int rank, int server, const proto::Exchange& message, const Bytes& payload);

  SimulatedNetwork& network() { return network_; }
  SchedulerCore& scheduler() { return scheduler_; }
  std::string Reason() const {
    return scheduler_.outcome() ? scheduler_.outcome()->reason() : "none";
  }
  int64_t dropped_by_servers();

  std::string log;
  Disk disk;
  int most_rounds_held = 0;  // By any server at once.

 private:
  using End = SimulatedNetwork::End;

  struct Node {
    proto::Role role = proto::WORKER;
    int rank = 0;
    int restarts = 0;
    std::string peer;
    SimulatedNetwork::Process* process = nullptr;
    End* uplink = nullptr;
    int new_workers = 0;
    std::unique_ptr<SimulatedWorker> worker;
    std::unique_ptr<ServerCore> server;
    uint32_t setup_generation = 0;
    std::map<int, std::pair<size_t, End*>>
        workers;  // By rank: its latest process, and the connection.
    std::set<int> open_chunks;
  };

  Node& Start(proto::Role role, int rank, int restarts, int new_workers = 0);
  Node* Find(const std::string& name);
  void Tell(const Node& node, proto::Control message, const Bytes& payload = {});
  void Beat(Node& node);
  void Tick();
  void Exit(Node& node);
  void OnControl(Node& node, const proto::Control& message, const Bytes& payload);
  void OnLauncherMessage(const Node& launcher, const proto::Control& message);
  void OnServerControl(Node& node, const proto::Control& message, const Bytes& payload);
  void OnServerExchange(Node& node, int worker, const proto::Exchange& message,
                        const Bytes& payload);
  End* ConnectToServer(size_t worker, const proto::Setup& setup, int place);
  void Drive(const std::function<void(SchedulerEffects&)>& event);
  void CarryOut(Node& server, const ServerEffects& effects);
  void DoOnDisk(const SchedulerEffects::DiskWork& work);

  const Options options_;
  const Layout layout_;
  SimulatedNetwork network_;
  SimulatedNetwork::Process* scheduler_process_;
  SchedulerCore scheduler_;
  std::deque<Node> nodes_;                // Every process that there has been.
  std::map<std::string, Node*> by_name_;  // The latest, and each by its peer.
  std::map<std::string, std::vector<float>> unsaved_;
  int launchers_ = 0;
};

}  // namespace lockstep
