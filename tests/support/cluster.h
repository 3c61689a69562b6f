#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <random>
#include <set>

#include "kvstore/client_core.h"
#include "scheduler/core.h"
#include "server/core.h"

namespace lockstep {

// The real scheduler, server and client cores, in one thread. Each link delivers in order, and a
// seed decides which link goes next. Workers make up a gradient from the samples and the weights.
class SimulatedCluster {
 public:
  static constexpr int64_t kWeights = 40'000;  // Five chunks.

  struct Options {
    std::string flags;
    int workers = 1;
    int servers = 1;
    std::vector<int64_t> shards;  // One entry for data that all workers read.
    uint64_t seed = 0;
    int credit_rounds = 2;
  };

  explicit SimulatedCluster(Options options);

  // Delivers one message, and returns false if there is none.
  bool Step();
  void Run() {
    while (Step()) {
    }
  }

  // Lets time pass. Every node sends heartbeats, except the `silent` ones such as "worker 1".
  void Pass(absl::Duration time, const std::set<std::string>& silent = {});

  // For messages that no node would send.
  void SendToScheduler(const std::string& peer, proto::Control message, const Bytes& payload = {});
  void SendToServer(int server, int worker, const proto::Exchange& message, const Bytes& payload);
  void SendToServer(int server, const proto::Control& message, const Bytes& payload);

  void SendToWorker(int rank, int server, const proto::Exchange& message, const Bytes& payload);

  SchedulerCore& scheduler() { return scheduler_; }
  int64_t dropped_by_servers() const;

  std::string log;
  std::string model;                                  // The bytes of the final weights.
  std::map<std::tuple<int, int, int64_t>, int> uses;  // Of each epoch, shard and sample.
  std::set<std::string> frozen;                       // Nodes that take no messages.
  int most_rounds_held = 0;                           // By any server at once.

 private:
  struct Server {
    std::vector<float> weights;
    std::unique_ptr<ServerCore> core;
    std::set<int> open_chunks;
  };
  struct Worker {
    std::optional<ClientCore> client;
    proto::Plan plan;
    int64_t next_index = 0;
    std::map<int, std::vector<float>> gradients;  // By first slice.
  };

  void Post(const std::string& from, const std::string& to, std::function<void()> delivery);
  void Tell(const std::string& node, const proto::Control& message, const Bytes& payload = {});
  void CarryOut(const SchedulerEffects& effects);
  void CarryOut(int server, const ServerCore::Effects& effects);
  void DeliverToWorker(int rank, const proto::Control& message);
  void Work(int rank);
  void Compute(int rank, const std::vector<TreeNode>& nodes);
  void Pull(int rank, int64_t version);

  const Options options_;
  const Layout layout_;
  absl::Time now_;
  SchedulerCore scheduler_;
  std::vector<Server> servers_;
  std::vector<Worker> workers_;
  std::map<std::pair<std::string, std::string>, std::deque<std::function<void()>>> links_;
  std::mt19937_64 random_;
};

}  // namespace lockstep
