#include "tests/support/cluster.h"

#include <glog/logging.h>

#include <algorithm>

#include "absl/strings/numbers.h"
#include "kvstore/plan.h"
#include "tests/support/fixtures.h"

namespace lockstep {
namespace {

using proto::Control;
using proto::Exchange;

std::string WorkerName(int rank) { return absl::StrCat("worker ", rank); }
std::string ServerName(int rank) { return absl::StrCat("server ", rank); }
Bytes CopyOf(const Bytes& bytes) {
  return Bytes::Own(std::vector(bytes.floats().begin(), bytes.floats().end()));
}

// The tree's definition, for a node whose slices' gradients `leaf` gives. Empty means absent.
std::vector<float> SumOf(TreeNode node, const std::function<std::vector<float>(int)>& leaf) {
  if (node.level == 0) return leaf(node.first);
  const TreeNode half = {node.first, node.level - 1};
  std::vector<float> left = SumOf(half, leaf);
  std::vector<float> right = SumOf({half.end(), half.level}, leaf);
  if (left.empty()) return right;
  for (size_t i = 0; i < right.size(); ++i) left[i] += right[i];
  return left;
}

}  // namespace

SimulatedCluster::SimulatedCluster(Options options)
    : options_(std::move(options)),
      layout_(*Layout::Make(PlainTensors(kWeights))),
      scheduler_(JobOf((options_.shards.size() > 1 ? "--data_train={rank} " : "--data_train=all ") +
                           options_.flags,
                       options_.workers),
                 options_.workers, options_.servers, {}, now_),
      servers_(options_.servers),
      workers_(options_.workers),
      random_(options_.seed) {
  for (int i = 0; i < options_.workers + options_.servers; ++i) {
    const bool is_worker = i < options_.workers;
    const int rank = is_worker ? i : i - options_.workers;
    Control message;
    message.mutable_registration()->set_role(is_worker ? proto::WORKER : proto::SERVER);
    message.mutable_registration()->set_rank(rank);
    Tell(is_worker ? WorkerName(rank) : ServerName(rank), message);
  }
}

void SimulatedCluster::Post(const std::string& from, const std::string& to,
                            std::function<void()> delivery) {
  links_[{from, to}].push_back(std::move(delivery));
}

bool SimulatedCluster::Step() {
  std::vector<std::deque<std::function<void()>>*> ready;
  for (auto& [ends, queue] : links_) {
    // A server reads its workers' messages only once it is set up.
    int server = 0;
    const bool too_early = ends.first != "scheduler" && ends.second.starts_with("server") &&
                           absl::SimpleAtoi(ends.second.substr(7), &server) &&
                           !servers_[server].core;
    if (!queue.empty() && !too_early && !frozen.contains(ends.first) &&
        !frozen.contains(ends.second))
      ready.push_back(&queue);
  }
  if (ready.empty()) return false;
  auto& queue = *ready[random_() % ready.size()];
  const std::function<void()> delivery = std::move(queue.front());
  queue.pop_front();
  delivery();
  return true;
}

void SimulatedCluster::Pass(absl::Duration time, const std::set<std::string>& silent) {
  now_ += time;
  const proto::JobStatus status = scheduler_.Status(now_);
  for (const proto::JobStatus::Node& node : status.nodes()) {
    Control heartbeat;
    heartbeat.mutable_heartbeat()->set_activity(
        frozen.contains(node.name()) ? proto::Heartbeat::COMPUTE : proto::Heartbeat::WAITING);
    if (!silent.contains(node.name()) && node.state() != "not registered" &&
        node.name() != "scheduler")
      SendToScheduler(node.name(), heartbeat);
  }
  SchedulerEffects effects;
  scheduler_.OnTick(now_, effects);
  CarryOut(effects);
}

void SimulatedCluster::Tell(const std::string& node, const Control& message, const Bytes& payload) {
  Post(node, "scheduler",
       [=, this, copy = CopyOf(payload)] { SendToScheduler(node, message, copy); });
}

void SimulatedCluster::SendToScheduler(const std::string& peer, Control message,
                                       const Bytes& payload) {
  if (!message.has_protocol_version()) message.set_protocol_version(kProtocolVersion);
  SchedulerEffects effects;
  scheduler_.OnMessage(peer, message, payload, now_, effects);
  if (effects.model) {
    model = effects.model->contains("w") ? effects.model->at("w").bytes.view() : "";
    scheduler_.Stop(0, "done", now_, effects);
  }
  CarryOut(effects);
}

void SimulatedCluster::CarryOut(const SchedulerEffects& effects) {
  for (const auto& line : effects.lines) absl::StrAppend(&log, line.text, "\n");
  for (const auto& [peer, message, payload] : effects.messages) {
    int rank = 0;
    if (message.has_stop())
      absl::StrAppend(&log, "(to ", peer, ": ", message.stop().reason(), ")\n");
    if (message.has_stop() || message.has_heartbeat() || peer.size() < 8 ||
        !absl::SimpleAtoi(peer.substr(7), &rank))
      continue;
    if (peer.starts_with("worker")) {
      Post("scheduler", peer, [=, this] { DeliverToWorker(rank, message); });
    } else {
      Post("scheduler", peer, [=, this] { SendToServer(rank, message, payload); });
    }
  }
}

void SimulatedCluster::SendToServer(int server, const Control& message, const Bytes& payload) {
  Server& state = servers_[server];
  ServerCore::Effects effects;
  if (state.core) {
    state.core->OnControl(message, payload, now_, effects);
  } else if (message.has_welcome()) {
    effects.to_scheduler.emplace_back().message.mutable_listening();
  } else if (message.has_setup()) {
    state.weights.resize(Store::ValuesNeeded(layout_, server, options_.servers));
    state.core = std::make_unique<ServerCore>(
        message.setup(), layout_, server, state.weights,
        Bytes(state.weights.data(), 4 * state.weights.size(), nullptr));
    effects.to_scheduler.emplace_back().message.mutable_set_up();
  }
  CarryOut(server, effects);
}

void SimulatedCluster::SendToServer(int server, int worker, const Exchange& message,
                                    const Bytes& payload) {
  Server& state = servers_[server];
  ServerCore::Effects effects;
  if (message.has_pull()) state.core->OnPull(worker, message.pull(), effects);
  if (message.has_push()) {
    state.open_chunks.insert(message.push().chunk());
    most_rounds_held = std::max(most_rounds_held, static_cast<int>(state.open_chunks.size()));
    state.core->OnPush(worker, message.push(), payload, now_, effects);
    if (!effects.to_workers.empty()) state.open_chunks.erase(message.push().chunk());
  }
  CarryOut(server, effects);
}

void SimulatedCluster::CarryOut(int server, const ServerCore::Effects& effects) {
  for (const auto& [message, payload] : effects.to_scheduler)
    Tell(ServerName(server), message, payload);
  for (const auto& [rank, message, payload] : effects.to_workers) {
    Post(ServerName(server), WorkerName(rank),
         [=, this, copy = CopyOf(payload)] { SendToWorker(rank, server, message, copy); });
  }
}

void SimulatedCluster::SendToWorker(int rank, int server, const Exchange& message,
                                    const Bytes& payload) {
  std::optional<ClientCore>& client = workers_[rank].client;
  if (!client) return;
  if (message.has_credit())
    client->OnCredit(server, message.credit().chunk(), message.credit().step());
  if (message.has_weights())
    client->OnWeights(server, message.weights().chunk(), message.weights().version(), payload);
  Work(rank);
}

void SimulatedCluster::DeliverToWorker(int rank, const Control& message) {
  Worker& worker = workers_[rank];
  Control answer;
  if (message.has_welcome()) {
    answer.mutable_ready()->set_train_samples(
        options_.shards[options_.shards.size() > 1 ? rank : 0]);
    *answer.mutable_ready()->mutable_tensors() = layout_.tensors();
    Tell(WorkerName(rank), answer);
  } else if (message.has_setup()) {
    worker.client.emplace(layout_, std::vector(options_.servers, options_.credit_rounds));
    answer.mutable_set_up();
    Tell(WorkerName(rank), answer);
  } else if (message.has_plan() && !message.plan().validation() && worker.client) {
    worker.plan = message.plan();
    worker.next_index = 0;
    Work(rank);
  }
}

void SimulatedCluster::Pull(int rank, int64_t version) {
  workers_[rank].client->StartPull(version);
  Exchange pull;
  pull.mutable_pull()->set_version(version);
  for (int server = 0; server < options_.servers; ++server) {
    Post(WorkerName(rank), ServerName(server), [=, this] { SendToServer(server, rank, pull, {}); });
  }
}

void SimulatedCluster::Work(int rank) {
  Worker& worker = workers_[rank];
  while (worker.client->pull_complete() && worker.next_index < worker.plan.budget()) {
    const std::vector<TreeNode> nodes =
        NodesToPush(SliceOwners(worker.plan, worker.next_index, rank));
    const int64_t step = worker.plan.first_step() + worker.next_index;
    if (!nodes.empty() && worker.client->version() < step) {
      Pull(rank, step);
      break;
    }
    if (!nodes.empty()) Compute(rank, nodes);
    ++worker.next_index;
  }
  for (const auto& [step, chunk, node] : worker.client->TakeSendable()) {
    Exchange message;
    message.mutable_push()->set_step(step);
    message.mutable_push()->set_chunk(chunk);
    message.mutable_push()->set_first_slice(node.first);
    message.mutable_push()->set_level(node.level);
    const Bytes values = CopyOf({&worker.gradients[node.first][layout_.ChunkRange(chunk).begin],
                                 layout_.ChunkBytes(chunk), nullptr});
    const int server = Layout::ServerOf(chunk, options_.servers);
    Post(WorkerName(rank), ServerName(server),
         [=, this] { SendToServer(server, rank, message, values); });
  }
}

void SimulatedCluster::Compute(int rank, const std::vector<TreeNode>& nodes) {
  Worker& worker = workers_[rank];
  std::vector<float> weights;
  for (int chunk = 0; chunk < layout_.num_chunks(); ++chunk)
    std::ranges::copy(worker.client->weights(chunk).floats(), std::back_inserter(weights));
  const std::vector<Slice> slices = SlicesOfStep(worker.plan, worker.next_index);
  const auto leaf = [&](int slice) -> std::vector<float> {
    if (slice >= std::ssize(slices) || slices[slice].positions.empty()) return {};
    float factor = 0;
    for (const int64_t sample : SamplesOf(worker.plan, slices[slice])) {
      ++uses[{worker.plan.epoch(), slices[slice].shard, sample}];
      factor += 1 / static_cast<float>(sample + 3);
    }
    std::vector<float> gradient = weights;
    for (float& value : gradient) value *= factor;
    gradient[0] = factor;
    return gradient;
  };
  Pull(rank, worker.client->version() + 1);
  for (const TreeNode node : nodes) {
    worker.gradients[node.first] = SumOf(node, leaf);
    for (int chunk = 0; chunk < layout_.num_chunks(); ++chunk) worker.client->Offer(chunk, node);
  }
}

int64_t SimulatedCluster::dropped_by_servers() const {
  int64_t dropped = 0;
  for (const Server& server : servers_) dropped += server.core->Progress().dropped_messages();
  return dropped;
}

}  // namespace lockstep
