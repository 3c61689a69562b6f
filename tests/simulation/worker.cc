#include "tests/simulation/worker.h"

#include <cmath>
#include <numeric>

#include "job/job.h"
#include "kvstore/plan.h"
#include "kvstore/row_list.h"
#include "tests/support/fixtures.h"

namespace lockstep {
namespace {

using proto::Control;
using proto::Exchange;

constexpr int64_t kWeights = 16'500;
constexpr int64_t kWidth = 1 << 14;  // So that a few rows make several blocks.
constexpr int kTable = 3;

const std::vector<int64_t> kRows = {0, 5, 8};

}  // namespace

Layout SimulatedLayout(bool has_table) {
  TensorSpecs tensors = PlainTensors(kWeights);
  tensors.Add()->set_name("squares");
  tensors.SwapElements(1, 2);
  if (has_table) {
    proto::TensorSpec& table = *tensors.Add();
    table.set_name("table");
    table.set_kind(proto::TensorSpec::TABLE);
    table.add_shape(9);
    table.add_shape(kWidth);
    table.set_constant(0.5);
  }
  return *Layout::Make(tensors);
}

std::array<double, 2> MetricsOfSample(int shard, int64_t sample) {
  const int64_t number = (1 + sample + 17 * shard) % 61;
  return {static_cast<double>(number), static_cast<double>(number * number)};
}

proto::Shard SimulatedWorker::ShardOf(int number) const {
  proto::Shard shard;
  shard.set_number(number);
  shard.set_train_samples(world_.shards[number % world_.shards.size()]);
  shard.set_val_samples(world_.val_samples);
  return shard;
}

proto::Heartbeat SimulatedWorker::Progress() const {
  proto::Heartbeat progress;
  progress.set_activity(is_computing_ ? proto::Heartbeat::COMPUTE : proto::Heartbeat::WAITING);
  progress.set_step(step_);
  progress.set_samples(samples_);
  return progress;
}

void SimulatedWorker::OnControl(const Control& message) {
  if (message.has_heartbeat() || (is_stuck && is_computing_)) return;
  ++turn_;
  is_computing_ = false;
  plan_.Clear();
  Control answer;
  if (message.has_welcome()) {
    welcome_ = message.welcome();
    for (const int shard : welcome_.shards())
      *answer.mutable_ready()->add_shards() = ShardOf(shard);
    *answer.mutable_ready()->mutable_tensors() = world_.layout.tensors();
  } else if (message.has_setup()) {
    client_.reset();
    servers_.clear();
    for (int place = 0; place < message.setup().servers_size(); ++place)
      servers_.push_back(world_.connect(message.setup(), place));
    answer.mutable_set_up()->set_generation(message.setup().generation());
  } else if (message.has_open_shard()) {
    *answer.mutable_shard_opened() = ShardOf(message.open_shard());
    if (world_.shards_are_private) answer.mutable_shard_opened()->set_problem("no such file");
  } else if (message.has_plan() && !servers_.empty()) {
    plan_ = message.plan();
    client_.emplace(
        world_.layout,
        ClientCore::Options{plan_.generation(), plan_.start_step(), Staleness(welcome_.job()),
                            std::vector(servers_.size(), world_.credit_rounds)});
    step_ = plan_.start_step();
    rows_asked_ = -1;
    Work();
    return;
  }
  world_.tell(answer);
}

void SimulatedWorker::OnExchange(int place, const Exchange& message, const Bytes& payload) {
  if (!client_ || (is_stuck && is_computing_)) return;
  if (message.has_row_values() && message.generation() == plan_.generation()) {
    rows_[place].assign(payload.floats().begin(), payload.floats().end());
  } else {
    client_->Take(place, message, payload);
  }
  SendPushes();
  Work();
}

void SimulatedWorker::SendToAll(const Exchange& message) {
  for (SimulatedNetwork::End* server : servers_) world_.network.Send(server, {message});
}

void SimulatedWorker::PullRows() {
  rows_asked_ = step_;
  rows_.clear();
  const RowList list(kRows, kWidth, static_cast<int>(servers_.size()));
  for (const RowList::Message& part : list.messages()) {
    Exchange message = client_->NewMessage();
    message.mutable_row_pull()->set_table(kTable);
    message.mutable_row_pull()->mutable_ids()->Assign(list.IdsOf(part).begin(),
                                                      list.IdsOf(part).end());
    message.mutable_row_pull()->set_version(step_);
    message.mutable_row_pull()->set_oldest(client_->OldestFor(step_));
    world_.network.Send(servers_[part.server], {message});
  }
}

void SimulatedWorker::Work() {
  if (is_computing_ || !plan_.has_generation() || !client_->pull_complete()) return;
  while (!plan_.validation() && step_ < EndStep(plan_) &&
         NodesToPush(SliceOwners(plan_, step_ - plan_.first_step(), welcome_.rank())).empty())
    ++step_;
  if (step_ >= EndStep(plan_)) return;
  if (client_->version() < step_) {
    SendToAll(client_->StartPull(step_));
    return;
  }
  if (!world_.layout.tables().empty()) {
    if (rows_asked_ != step_) PullRows();
    if (rows_.size() < servers_.size()) return;
  }
  is_computing_ = true;
  world_.network.After(world_.network.Delay(absl::Milliseconds(200)), process_,
                       [this, turn = turn_] {
                         if (turn != turn_ || is_stuck) return;
                         is_computing_ = false;
                         plan_.validation() ? Validate() : Compute();
                       });
}

// The tree's definition. Empty means absent.
std::vector<float> SimulatedWorker::SumOf(
    TreeNode node, const std::function<std::vector<float>(int)>& leaf) const {
  if (node.first >= plan_.slice_workers_size()) return {};
  if (node.level == 0) return leaf(node.first);
  const TreeNode half = {node.first, node.level - 1};
  std::vector<float> left = SumOf(half, leaf);
  std::vector<float> right = SumOf({half.end(), half.level}, leaf);
  if (left.empty()) return right;
  for (size_t i = 0; i < right.size(); ++i) left[i] += right[i];
  return left;
}

std::vector<float> SimulatedWorker::PulledRows() {
  const RowList pulled(kRows, kWidth, static_cast<int>(servers_.size()));
  std::vector<float> values(kRows.size() * kWidth);
  for (const RowList::Message& part : pulled.messages())
    pulled.Spread(part, Bytes::Own(rows_[part.server]), values);
  return values;
}

void SimulatedWorker::PushRows(int slice, const std::vector<int64_t>& samples, float factor) {
  const int64_t row = samples[0] % std::ssize(kRows);
  std::vector<float> gradient(kWidth, factor);
  const RowList list({&kRows[row], 1}, kWidth, static_cast<int>(servers_.size()));
  const std::vector<Bytes> payloads = list.Sum(gradient);
  for (size_t i = 0; i < payloads.size(); ++i) {
    if (payloads[i].empty()) continue;
    Exchange message = client_->NewMessage();
    message.mutable_row_gradients()->set_table(kTable);
    message.mutable_row_gradients()->add_ids(kRows[row]);
    world_.network.Send(servers_[list.messages()[i].server], {message, payloads[i]});
  }
  client_->Offer(PushOf(kRowsChunk, {slice, 0}));
  SendPushes();
}

void SimulatedWorker::Compute() {
  const Layout& layout = world_.layout;
  std::vector<float> weights;
  for (int chunk = 0; chunk < layout.num_chunks(); ++chunk)
    weights.insert(weights.end(), client_->weights(chunk).floats().begin(),
                   client_->weights(chunk).floats().end());
  const int64_t first_weight = layout.TensorRange(2).begin;
  std::fill_n(weights.begin(), first_weight, 0);
  if (const std::optional<Exchange> pull = client_->BeginPushes()) SendToAll(*pull);
  const int64_t index = step_ - plan_.first_step();
  const std::vector<Slice> slices = SlicesOfStep(plan_, index);
  const std::vector<float> rows = layout.tables().empty() ? std::vector<float>() : PulledRows();
  const auto leaf = [&](int slice) -> std::vector<float> {
    const std::vector<int64_t> samples = SamplesOf(plan_, slices[slice]);
    if (samples.empty()) return {};
    // As in a real model, each chunk's gradient depends on the weights of every other.
    float factor = 0;
    for (int chunk = 0; chunk < layout.num_chunks(); ++chunk)
      factor += std::abs(weights[layout.ChunkRange(chunk).begin + first_weight]) / 8;
    for (size_t row = 0; row < rows.size(); row += kWidth) factor += std::abs(rows[row]) / 8;
    for (const int64_t sample : samples) factor += 1 / static_cast<float>(sample + 3);
    std::vector<float> gradient = weights;
    for (float& value : gradient) value *= factor;
    for (const int64_t sample : samples) {
      for (int metric = 0; metric < 2; ++metric)
        gradient[layout.TensorRange(metric).begin] +=
            static_cast<float>(MetricsOfSample(slices[slice].shard, sample)[metric]);
    }
    samples_ += std::ssize(samples);
    if (!layout.tables().empty()) PushRows(slice, samples, factor);
    return gradient;
  };
  for (const TreeNode node : NodesToPush(SliceOwners(plan_, index, welcome_.rank()))) {
    std::shared_ptr<std::vector<float>>& buffer = gradients_[node.first];
    if (buffer == nullptr || Staleness(welcome_.job()) > 0)
      buffer = std::make_shared<std::vector<float>>(weights.size());
    std::ranges::copy(SumOf(node, leaf), buffer->begin());
    for (int chunk = 0; chunk < layout.num_chunks(); ++chunk) client_->Offer(PushOf(chunk, node));
  }
  ++step_;
  SendPushes();
  Work();
}

void SimulatedWorker::SendPushes() {
  for (const Exchange& message : client_->TakeSendable()) {
    const int chunk = message.push().chunk();
    if (chunk == kRowsChunk) {
      SendToAll(message);
      continue;
    }
    const auto& buffer = gradients_[message.push().first_slice()];
    world_.network.Send(servers_[Layout::ServerOf(chunk, static_cast<int>(servers_.size()))],
                        {message, Bytes(&(*buffer)[world_.layout.ChunkRange(chunk).begin],
                                        world_.layout.ChunkBytes(chunk), buffer)});
  }
}

// The first metric shows which weights were seen, and the second which samples.
void SimulatedWorker::Validate() {
  for (int slice = 0; slice < plan_.slice_workers_size(); ++slice) {
    if (plan_.slice_workers(slice) != welcome_.rank()) continue;
    Control message;
    proto::ValidationReport& report = *message.mutable_validation_report();
    double squares = 0;
    for (int64_t index = 0; index < plan_.budget(); ++index) {
      for (const int64_t sample : SamplesOf(plan_, SlicesOfStep(plan_, index)[slice])) {
        squares += MetricsOfSample(0, sample)[1];
        report.set_samples(report.samples() + 1);
      }
    }
    report.set_generation(plan_.generation());
    report.set_slice(slice);
    report.add_sums(client_->weights(1).floats()[0]);
    report.add_sums(squares);
    world_.tell(message);
  }
  plan_.Clear();
}

}  // namespace lockstep
