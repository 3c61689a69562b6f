// Sends messages into a running cluster. The input is a list of records: how many deliveries to let
// pass first, the sender, the length, and the message.

#include <google/protobuf/text_format.h>

#include "tests/fuzz/targets.h"
#include "tests/support/cluster.h"

namespace lockstep {
namespace {

template <typename Message, typename Deliver>
bool Inject(std::string_view bytes, bool when_set_up, Deliver deliver) {
  SimulatedCluster cluster(
      {"--slices=3 --global_batch_size=4 --num_epochs=1 --clip_norm=1", 2, 2, {6}});
  while (when_set_up && cluster.log.empty() && cluster.Step()) {
  }
  bool all_parse = true;
  for (int count = 0; count < 20 && bytes.size() >= 3; ++count) {
    const auto [wait, sender, length] = LoadUnaligned<std::array<uint8_t, 3>>(bytes.data());
    for (int i = 0; i < wait % 32; ++i) cluster.Step();
    Message message;
    const bool parses = message.ParseFromString(bytes.substr(3, length));
    const size_t values = sender >= 128 ? 8016 : sender / 8;  // A whole chunk, or not.
    if (parses) deliver(cluster, sender % 8, message, Bytes::Own(std::vector<float>(values, 1)));
    all_parse = all_parse && parses;
    bytes.remove_prefix(std::min<size_t>(bytes.size(), 3 + length));
  }
  for (int i = 0; i < 500; ++i) cluster.Step();
  // Twice, since the first heartbeats may differ from injected ones, which counts as progress.
  for (int i = 0; i < 2; ++i) cluster.Pass(absl::Hours(2));
  if (!cluster.scheduler().outcome()) abort();  // Whatever it was told, the job has ended.
  return all_parse;
}

bool RunScheduler(std::string_view bytes) {
  return Inject<proto::Control>(
      bytes, false,
      [](SimulatedCluster& cluster, int sender, const proto::Control& message,
         const Bytes& payload) {
        constexpr std::array kPeers = {"worker 0", "worker 1", "server 0", "server 1",
                                       "launcher", "new",      "other",    "x"};
        // A valid model of gigabytes is no fault, but too large to try here.
        for (const proto::TensorSpec& tensor : message.ready().tensors()) {
          if (CheckedNumValues(tensor.shape(), int64_t{1} << 36) > 1 << 20) return;
        }
        cluster.SendToScheduler(kPeers[sender], message, payload);
      });
}

bool RunServerControl(std::string_view bytes) {
  return Inject<proto::Control>(
      bytes, true,
      [](SimulatedCluster& cluster, int sender, const proto::Control& message,
         const Bytes& payload) { cluster.SendToServer(sender % 2, message, payload); });
}

bool RunExchange(std::string_view bytes) {
  return Inject<proto::Exchange>(bytes, true,
                                 [](SimulatedCluster& cluster, int sender,
                                    const proto::Exchange& message, const Bytes& payload) {
                                   if (sender < 4) {
                                     cluster.SendToServer(sender % 2, sender / 2, message, payload);
                                   } else {
                                     cluster.SendToWorker(sender % 2, sender / 2 % 2, message,
                                                          payload);
                                   }
                                 });
}

template <typename Message>
std::vector<std::string> Seeds(const std::vector<std::pair<int, std::string>>& messages) {
  std::vector<std::string> seeds = {""};
  for (const auto& [sender, text] : messages) {
    Message message;
    if (!google::protobuf::TextFormat::ParseFromString(text, &message)) abort();
    const std::string bytes = message.SerializeAsString();
    seeds.push_back(std::string{5, static_cast<char>(sender), static_cast<char>(bytes.size())} +
                    bytes);
    seeds[0] += seeds.back();
  }
  return seeds;
}

}  // namespace

std::vector<FuzzTarget> MessageTargets() {
  return {
      {"scheduler", RunScheduler,
       Seeds<proto::Control>(
           {{0,
             "ready { train_samples: 6 val_samples: 1 tensors { name: 'loss' } tensors { name: 'w' "
             "kind: WEIGHT shape: 9 } }"},
            {4, "registration { role: LAUNCHER cores: 3 job { given: 'lr' lr: 0.001 } }"},
            {1, "heartbeat { step: 1 samples: 5 waiting_for: 1 }"},
            {2,
             "step_reports { steps { step: 0 sums: 1 seconds: 9 last_worker: 1 lag_seconds: 8 } }"},
            {3, "squared_norms { step: 0 norms: [1, 2] }"},
            {0, "validation_report { slice: 1 samples: 1 sums: 2 }"},
            {130, "chunk_fetched: 0"},
            {4, "node_exited { rank: 1 outcome { exit_status: 0 } }"}})},
      {"server_control", RunServerControl,
       Seeds<proto::Control>({{0,
                               "plan { budget: 2 global_batch_size: 4 shard_samples: [3, 4] "
                               "slice_workers: [0, 1, 1] shuffle_seed: 1 }"},
                              {129, "load_chunk: 1"},
                              {0, "fetch_chunk: 2"},
                              {1, "clip_scale { step: 0 scale: 0.5 }"}})},
      {"exchange", RunExchange,
       Seeds<proto::Exchange>({{128, "push { step: 0 chunk: 2 first_slice: 2 level: 1 }"},
                               {1, "pull { version: 1 shared: true }"},
                               {132, "weights { version: 1 chunk: 0 }"},
                               {5, "credit { step: 0 chunk: 1 }"}})},
  };
}

}  // namespace lockstep
