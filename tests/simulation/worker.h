#pragma once

#include <optional>
#include <set>

#include "kvstore/client_core.h"
#include "tests/simulation/network.h"

namespace lockstep {

// The model of a simulated job: two metrics that are sums of the samples' numbers, three chunks of
// weights, and perhaps a table.
Layout SimulatedLayout(bool has_table);
std::array<double, 2> MetricsOfSample(int shard, int64_t sample);

// Follows the scheduler as the native worker does, with the real client core. It makes up each
// gradient from the slice's samples and from all of the weights that it was sent.
class SimulatedWorker {
 public:
  struct World {
    SimulatedNetwork& network;
    const Layout& layout;
    std::vector<int64_t> shards;
    int64_t val_samples = 0;
    bool shards_are_private = false;
    int credit_rounds = 2;
    std::function<void(const proto::Control&)> tell;
    // To the server at `place` of a setup. Its messages go to OnExchange.
    std::function<SimulatedNetwork::End*(const proto::Setup&, int place)> connect;
  };

  SimulatedWorker(World world, SimulatedNetwork::Process* process)
      : world_(std::move(world)), process_(process) {}

  void OnControl(const proto::Control& message);
  void OnExchange(int place, const proto::Exchange& message, const Bytes& payload);
  proto::Heartbeat Progress() const;

  bool is_stuck = false;

 private:
  proto::Shard ShardOf(int number) const;
  void Work();
  void PullRows();
  void Compute();
  void Validate();
  std::vector<float> SumOf(TreeNode node, const std::function<std::vector<float>(int)>& leaf) const;
  std::vector<float> PulledRows();
  void PushRows(int slice, const std::vector<int64_t>& samples, float factor);
  void SendToAll(const proto::Exchange& message);
  void SendPushes();

  const World world_;
  SimulatedNetwork::Process* process_;
  proto::Welcome welcome_;
  std::vector<SimulatedNetwork::End*> servers_;
  std::optional<ClientCore> client_;
  proto::Plan plan_;
  int64_t step_ = 0;
  int64_t samples_ = 0;
  uint32_t turn_ = 0;  // Each instruction ends the work of the one before.
  bool is_computing_ = false;
  std::map<int, std::vector<float>> rows_;  // By place, once they have come.
  int64_t rows_asked_ = -1;
  std::map<int, std::shared_ptr<std::vector<float>>> gradients_;  // By first slice.
};

}  // namespace lockstep
