#pragma once

#include <map>
#include <memory>
#include <string>

#include "tests/simulation/programs.h"
#include "tests/simulation/scheduler_process.h"

namespace lockstep {

// The real scheduler, services, clients and checkpoints, with a launcher, in one thread. A seed
// decides every delay and every fault of the wires. Nodes are named as in the log: "worker 1".
class SimulatedCluster {
 public:
  using Disk = SimulatedDisk;
  static constexpr const char* kRunFolder = Disk::kRunFolder;

  struct Options {
    std::string flags;
    int workers = 1;
    int servers = 1;
    SimulatedWorkload workload;
    uint64_t seed = 0;
    int credit_rounds = 2;
    double sharing_rate = 0;  // The share of links on which memory is shared.
    double wire_fault_rate = 0;
    bool has_slow_disk =
        false;  // Otherwise only a commit and the search for a checkpoint take time.
    std::set<std::string> absent;  // Never started.
    std::shared_ptr<Disk> disk = std::make_shared<Disk>();
    std::optional<Checkpoint> resumed;
    std::shared_ptr<WeightHistory> history;
    bool keeps_journal = false;
  };

  explicit SimulatedCluster(Options options);

  // Returns false once the scheduler would exit, or an invariant has been broken.
  bool Step() {
    return !scheduler_.CanExit() && (!stops_at_violation || violation().empty()) && network_.Step();
  }
  void RunFor(absl::Duration time = absl::Hours(24));

  // Faults. These four return false, and do nothing, if the node is not running.
  bool Kill(const std::string& node);
  bool Pause(const std::string& node, absl::Duration time);
  bool Stick(const std::string& worker);    // Its next computation never ends.
  bool Terminate(const std::string& node);  // With SIGTERM.
  void StallDisk(absl::Duration time) { scheduler_.StallDisk(time); }
  // Needs a journal. Another takes over after `pause`, which stands for a freeze too.
  void KillScheduler(absl::Duration pause) { scheduler_.Kill(pause); }
  void Join(int workers);
  void Interrupt();
  // The scheduler's host loses its power, perhaps in the middle of a commit.
  void CutPower(std::mt19937_64& random);

  // For messages that no node would send.
  void SendToScheduler(const std::string& node, proto::Control message, const Bytes& payload = {});
  void SendToServer(int server, int worker, const SimulatedNetwork::Message& message);
  void SendToWorker(int rank, int server, const proto::Exchange& message, const Bytes& payload);

  SimulatedNetwork& network() { return network_; }
  const SchedulerCore& scheduler() const { return scheduler_.core().core(); }
  proto::JobStatus Status() const { return scheduler_.core().Status(network_.now()); }
  Disk& disk() const { return *options_.disk; }
  const std::string& violation() const { return invariants_.violation(); }

  std::string log;
  bool stops_at_violation = true;

 private:
  using End = SimulatedNetwork::End;

  struct Node {
    proto::Role role = proto::WORKER;
    int rank = 0;
    int restarts = 0;
    int number = 0;  // Among all processes.
    SimulatedNetwork::Process* process = nullptr;
    End* uplink = nullptr;
    int new_workers = 0;
    End* cargo = nullptr;
    bool got_sigterm = false;
    uint32_t setup_generation = 0;
    std::unique_ptr<WorkerProcess> worker;
    std::unique_ptr<Service> service;
    std::map<int, std::pair<int, End*>> workers;  // By rank: its latest process, and the link.
  };

  void Start(proto::Role role, int rank, int restarts, int new_workers = 0);
  std::unique_ptr<WorkerProcess> NewWorker(Node& node);
  Node* Find(const std::string& name);
  void Tell(const Node& node, proto::Control message, const Bytes& payload = {});
  void Beat(Node& node);
  void Exit(Node& node, int status, bool by_itself);
  void OnControl(Node& node, const proto::Control& message, const Bytes& payload);
  void ConnectCargo(Node& node, const proto::CargoPort& where);
  void OnLauncherMessage(const Node& launcher, const proto::Control& message);
  void OnServerControl(Node& node, const proto::Control& message, const Bytes& payload);
  WorkerProcess::Server ConnectToServer(Node& from, const proto::Setup& setup, int place,
                                        const Bytes& memory);
  void CarryOut(Node& server);

  const Options options_;
  const proto::Job job_;
  const Layout layout_;
  Invariants invariants_;
  SimulatedNetwork network_;
  SchedulerProcess scheduler_;
  std::map<std::string, Node*> by_name_;  // The latest, and each by its peer.
  int launchers_ = 0;
  std::deque<Node> nodes_;  // Every process that there has been. Last, since they use the rest.
};

}  // namespace lockstep
