// Sends messages into a running cluster. The input is a list of records: how many deliveries to let
// pass first, the sender, the length, and the message.

#include <google/protobuf/text_format.h>

#include "server/collective_service.h"
#include "store/key_service.h"
#include "tests/fuzz/targets.h"
#include "tests/simulation/cluster.h"

namespace lockstep {
namespace {

template <typename Message, typename Deliver>
bool Inject(std::string_view bytes, bool when_set_up, proto::Ready::Kind kind, Deliver deliver) {
  SimulatedCluster cluster(
      {"--slices=3 --global_batch_size=4 --num_epochs=1 --clip_norm=1 --node_timeout=1 "
       "--step_timeout=2 --max_restarts=1",
       2,
       2,
       {.kind = kind, .shards = {6}, .has_table = kind == proto::Ready::PROGRAM}});
  cluster.stops_at_violation = false;
  while (when_set_up && cluster.log.empty() && cluster.Step()) {
  }
  bool all_parse = true;
  for (int count = 0; count < 20 && bytes.size() >= 3; ++count) {
    const auto [wait, sender, length] = LoadUnaligned<std::array<uint8_t, 3>>(bytes.data());
    for (int i = 0; i < wait % 32; ++i) cluster.Step();
    Message message;
    const bool parses = message.ParseFromString(bytes.substr(3, length));
    const size_t values = sender >= 128 ? 5520 : sender / 8;  // A whole chunk, or not.
    if (parses) deliver(cluster, sender % 8, message, Bytes::Own(std::vector<float>(values, 1)));
    all_parse = all_parse && parses;
    bytes.remove_prefix(std::min<size_t>(bytes.size(), 3 + length));
  }
  cluster.RunFor(absl::Minutes(2));
  if (!cluster.scheduler().outcome()) abort();  // Whatever it was told, the job has ended.
  return all_parse;
}

template <proto::Ready::Kind kKind>
bool RunScheduler(std::string_view bytes) {
  return Inject<proto::Control>(
      bytes, kKind == proto::Ready::PROGRAM, kKind,
      [](SimulatedCluster& cluster, int sender, const proto::Control& message,
         const Bytes& payload) {
        constexpr std::array kPeers = {"worker 0",   "worker 1", "server 0", "server 1",
                                       "launcher 0", "new",      "other",    "x"};
        // The simulated nodes have one model, and a launcher would start every worker that is asked
        // for.
        if (!message.ready().tensors().empty() || message.registration().new_workers() > 4 ||
            message.has_listening())
          return;
        cluster.SendToScheduler(kPeers[sender], message, payload);
      });
}

bool RunServerControl(std::string_view bytes) {
  return Inject<proto::Control>(
      bytes, true, proto::Ready::NATIVE,
      [](SimulatedCluster& cluster, int sender, const proto::Control& message,
         const Bytes& payload) { cluster.SendToServer(sender % 2, 0, {message, payload}); });
}

template <proto::Ready::Kind kKind>
bool RunExchange(std::string_view bytes) {
  return Inject<proto::Exchange>(
      bytes, true, kKind,
      [](SimulatedCluster& cluster, int sender, const proto::Exchange& message,
         const Bytes& payload) {
        if (sender < 4) {
          cluster.SendToServer(sender % 2, sender / 2, {message, payload});
        } else {
          cluster.SendToWorker(sender % 2, sender / 2 % 2, message, payload);
        }
      });
}

// A service by itself. `kPart` gives the part of an Exchange that the input's messages are.
template <typename OneService, auto kPart, size_t kMemoryBytes>
bool RunService(std::string_view bytes) {
  proto::Setup setup;
  setup.add_servers();
  setup.set_num_workers(2);
  if (!bytes.empty() && bytes[0] % 2 == 0) setup.mutable_job()->set_kv_store("dist_async");
  OneService service(setup, *Segment::Make(kMemoryBytes, /*shared=*/false));
  bool all_parse = true;
  for (; bytes.size() >= 3;
       bytes.remove_prefix(std::min<size_t>(bytes.size(), 3 + static_cast<uint8_t>(bytes[2])))) {
    const auto sender = static_cast<uint8_t>(bytes[1]);
    proto::Exchange message;
    all_parse =
        (message.*kPart)()->ParseFromString(bytes.substr(3, static_cast<uint8_t>(bytes[2]))) &&
        all_parse;
    const Bytes values = Bytes::Own(std::vector<float>(sender / 2, 1));
    service.OnExchange({sender % 2, values}, message, values, {});
  }
  return all_parse;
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
      {"script_scheduler", RunScheduler<proto::Ready::PROGRAM>,
       Seeds<proto::Control>({{0,
                               "stand { kind: STEP call: 1 step: 1 is_safe: true slices: 3 "
                               "samples: 6 global_batch_size: 4 }"},
                              {1,
                               "stand { kind: SAVE call: 1 file: 'a/b' checksums { tensor: 'w' "
                               "crc32c: 1 } remedy: ADOPT }"},
                              {1, "stand { kind: SUM call: 2 is_halted: true has_streams: true }"},
                              {0, "stand { kind: RAISED doing: 'x' }"},
                              {0,
                               "parcel { generation: 5 tensors { name: 'w' dtype: 'F32' shape: 1 } "
                               "table_moments: 1 }"},
                              {0, "piece { generation: 5 data: 'abcd' }"},
                              {1, "sample { newcomer: 1 values: 1 }"},
                              {1,
                               "step_reports { steps { step: 0 samples: 4 metrics { name: 'loss' "
                               "sum: 1 count: 1 } } }"}})},
      {"script_exchange", RunExchange<proto::Ready::PROGRAM>,
       Seeds<proto::Exchange>(
           {{128, "generation: 4 push { step: 2 chunk: 1 slices: 3 values: 5520 wide_values: 16 }"},
            {0,
             "generation: 4 call { number: 2 check_in { members: 1 work { tables { tensor: 1 "
             "calls: 1 weights: 2 } } } }"},
            {8, "generation: 4 call { number: 2 note_of_slice: 1 }"},
            {4, "generation: 4 call { number: 2 result: true }"},
            {5, "generation: 4 weights { version: 3 chunk: 1 is_empty: true }"}})},
      {"scheduler", RunScheduler<proto::Ready::NATIVE>,
       Seeds<proto::Control>(
           {{0, "ready { shards { train_samples: 6 val_samples: 1 } }"},
            {4, "registration { role: LAUNCHER cores: 3 job { given: 'lr' lr: 0.001 } }"},
            {1, "heartbeat { step: 1 samples: 5 waiting_for: 1 }"},
            {2,
             "step_reports { steps { step: 0 sums: 1 seconds: 9 last_worker: 1 lag_seconds: 8 } }"},
            {3, "squared_norms { step: 0 norms: [1, 2] blocks: [0, 2] }"},
            {0, "validation_report { slice: 1 samples: 1 sums: 2 }"},
            {130, "fetched { number: 0 }"},
            {2, "plan_accepted { generation: 2 oldest: 1 }"},
            {1, "failure { exit_status: 1 }"},
            {4, "node_exited { rank: 1 outcome { exit_status: 0 } }"}})},
      {"server_control", RunServerControl,
       Seeds<proto::Control>(
           {{0,
             "plan { generation: 9 budget: 2 global_batch_size: 4 shard_samples: [3, 4] "
             "slice_workers: [0, 1, 1] shuffle_seed: 1 }"},
            {129, "load { number: 1 }"},
            {0, "hold: 3"},
            {0, "cut { step: 1 }"},
            {0, "fetch: 2"},
            {1, "clip_scale { step: 0 scale: 0.5 }"}})},
      {"collectives",
       RunService<CollectiveService, &proto::Exchange::mutable_call_piece, 2 * kCallPieceBytes>,
       Seeds<proto::CallPiece>(
           {{8,
             "members: 2 bytes: 16 wants_result: true reduction { operation: MEAN type: FLOAT16 }"},
            {9, "members: 2 member: 1 bytes: 8 shared_offset: 8 has_mapped: true"},
            {8, "group: 1 members: 1 bytes: 16 reduction { operation: MAX type: INT64 }"},
            {0, "group: 1 call: 1 members: 1 closes_group: true"},
            {0, "call: 1 number: 9 members: 2 digest: 1 made { what: 'barrier' }"}})},
      {"keys", RunService<KeyService, &proto::Exchange::mutable_keys, 1 << 14>,
       Seeds<proto::KeyMessage>(
           {{0, "declare { tensor { name: 'w' shape: 9 } }"},
            {0, "declare { tensor { name: 't' kind: TABLE shape: [9, 2] normal_deviation: 1 } }"},
            {32, "piece { action: SET array: 1 }"},
            {32, "piece { wants_values: true } optimizer { kind: adam }"},
            {8, "piece { key: 1 rows: [8, 0] } optimizer { momentum: 1 }"},
            {32, "batch { pieces { action: PULL } pieces { } payload_bytes: [0, 64] }"},
            {1, "barrier: 0"},
            {0, "piece { action: PULL key: 1 rows: 3 wants_values: true }"},
            {0, "blocked { received: 6 }"}})},
      {"exchange", RunExchange<proto::Ready::NATIVE>,
       Seeds<proto::Exchange>(
           {{128, "generation: 2 push { step: 0 chunk: 2 first_slice: 2 level: 1 }"},
            {1, "generation: 2 pull { version: 1 shared: true }"},
            {132, "generation: 2 weights { version: 1 chunk: 0 }"},
            {5, "credit { step: 0 chunk: 1 }"}})},
  };
}

}  // namespace lockstep
