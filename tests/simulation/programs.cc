#include "tests/simulation/programs.h"

#include <cmath>
#include <numeric>

#include "absl/crc/crc32c.h"
#include "client/key_client.h"
#include "client/plan_client.h"
#include "client/script_client.h"
#include "store/policy.h"

namespace lockstep {
namespace {

using proto::Control;
using proto::Parcel;
using proto::Stand;
using proto::TensorSpec;

constexpr int64_t kWeights = 16'500;
constexpr int64_t kWidth = 256;
constexpr std::array<int64_t, 3> kRows = {0, 300, 513};  // One in each block of the table.

// Tensors by their place after the metrics.
int Statistic(const Layout& layout) { return layout.num_metrics(); }
int Weights(const Layout& layout) { return layout.num_metrics() + 1; }
int Table(const Layout& layout) { return layout.num_metrics() + 2; }

// What a slice has read and computes from.
struct Inputs {
  // A slice's gradient is the weights times this. As in a real model it depends on every chunk.
  float Factor() const {
    float factor = std::abs(statistic) / 8;
    for (const int64_t weight : {int64_t{0}, kWeights / 2, kWeights - 1})
      factor += std::abs(weights[weight]) / 8;
    for (size_t row = 0; row < rows.size(); row += kWidth) factor += std::abs(rows[row]) / 8;
    for (const int64_t sample : samples) factor += 1 / static_cast<float>(sample + 3);
    return factor;
  }
  double SumOf(int metric) const {
    double sum = 0;
    for (const int64_t sample : samples) sum += MetricsOfSample(shard, sample)[metric];
    return sum;
  }
  std::span<const int64_t> RowToPush() const { return {&kRows[samples[0] % kRows.size()], 1}; }

  float statistic = 0;
  std::vector<float> weights = std::vector<float>(kWeights);
  std::vector<float> rows;
  int shard = 0;
  std::vector<int64_t> samples;
};

// It stands for worker/main.cc and worker/trainer.cc, with the host as its device.
class NativeProgram {
 public:
  NativeProgram(const SimulatedWorkload& workload, const Layout& layout, WorkerProcess& process)
      : workload_(workload), layout_(layout), process_(process) {}

  absl::Status Run() {
    RETURN_IF_ERROR(connections_->AwaitWelcome());
    Control message;
    for (const int shard : connections_->welcome().shards())
      *message.mutable_ready()->add_shards() = ShardOf(shard);
    *message.mutable_ready()->mutable_tensors() = layout_.tensors();
    connections_->Tell(message);
    while (true) {
      ASSIGN_OR_RETURN(const Control instruction, client_.AwaitInstruction());
      if (const absl::Status status = Follow(instruction); !absl::IsAborted(status))
        RETURN_IF_ERROR(status);
    }
  }

 private:
  proto::Shard ShardOf(int number) const {
    proto::Shard shard;
    shard.set_number(number);
    shard.set_train_samples(workload_.shards[number % workload_.shards.size()]);
    shard.set_val_samples(workload_.val_samples);
    return shard;
  }

  absl::Status Follow(const Control& instruction) {
    RETURN_IF_ERROR(client_.Follow(instruction));
    if (instruction.has_open_shard()) {
      Control message;
      *message.mutable_shard_opened() = ShardOf(instruction.open_shard());
      if (workload_.shards_are_private) message.mutable_shard_opened()->set_problem("no such file");
      connections_->Tell(message);
    }
    if (!client_.plan().has_generation()) return absl::OkStatus();
    HostSums sums(layout_, client_.tensors(), /*has_doubles=*/false);
    for (int64_t version = -1;;) {
      ASSIGN_OR_RETURN(const std::optional<Task> task, client_.NextTask());
      if (!task) return absl::OkStatus();
      if (std::exchange(version, task->version) != task->version) RETURN_IF_ERROR(ReadWeights());
      RETURN_IF_ERROR(Compute(*task, sums));
    }
  }

  absl::Status ReadWeights() {
    for (int chunk = 0; chunk < layout_.num_chunks(); ++chunk) {
      ASSIGN_OR_RETURN(const std::span<const float> values, client_.tensors().AwaitChunk(chunk));
      for (const Layout::Part& part : layout_.PartsOf(chunk)) {
        if (part.tensor == Statistic(layout_)) inputs_.statistic = values[part.in_chunk];
        if (part.tensor == Weights(layout_))
          std::copy_n(&values[part.in_chunk], part.size, &inputs_.weights[part.in_tensor]);
      }
    }
    return absl::OkStatus();
  }

  absl::Status Compute(const Task& task, HostSums& sums) {
    inputs_.shard = task.slice.shard;
    inputs_.samples = SamplesOf(client_.plan(), task.slice);
    inputs_.rows.resize(workload_.has_table ? kRows.size() * kWidth : 0);
    if (workload_.has_table)
      RETURN_IF_ERROR(
          client_.tensors().PullRows(Table(layout_), kRows, task.version, inputs_.rows));
    connections_->meter().SetActivity(proto::Heartbeat::COMPUTE);
    process_.Compute();
    RETURN_IF_ERROR(connections_->Check());
    const float factor = inputs_.Factor();
    proto::ValidationReport result;
    result.set_samples(std::ssize(inputs_.samples));
    if (client_.plan().validation()) {
      result.add_sums(factor);  // It shows which weights were seen.
      result.add_sums(inputs_.SumOf(1));
    } else {
      sums.Start(task, client_.plan().slice_workers_size());
      if (workload_.has_table)
        client_.tensors().PushRows(Table(layout_), inputs_.RowToPush(),
                                   std::vector(kWidth, factor));
      sums.Write(Weights(layout_), inputs_.weights.data(), factor);
      sums.Write(Statistic(layout_), &factor, 1);
      for (const int metric : {0, 1}) {
        const auto sum = static_cast<float>(inputs_.SumOf(metric));
        sums.Write(metric, &sum, 1);
      }
      sums.EndTask();
      if (workload_.has_table) client_.tensors().Push(kRowsChunk, {task.number, 0});
      client_.tensors().Flush();
    }
    client_.EndTask(result);
    return absl::OkStatus();
  }

  const SimulatedWorkload& workload_;
  const Layout& layout_;
  WorkerProcess& process_;
  const std::unique_ptr<Connections> connections_ = process_.Connect();
  PlanClient client_{*connections_, layout_};
  Inputs inputs_;
};

// It stands for a script, and for python/lockstep/torch. The script is a list of calls, so that a
// newcomer catches up by taking a place in it.
class ScriptProgram {
 public:
  ScriptProgram(const SimulatedWorkload& workload, const Layout& layout, WorkerProcess& process)
      : workload_(workload), layout_(layout), process_(process) {}

  absl::Status Run() {
    for (int64_t i = 0; i < kWeights; ++i) inputs_.weights[i] = static_cast<float>(i % 7 - 3) / 4;
    proto::Ready ready;
    *ready.mutable_tensors() = layout_.tensors();
    ASSIGN_OR_RETURN(client_, ScriptClient::Join(process_.Connect(), ready));
    inputs_.shard = has_streams() ? client_->connections().welcome().rank() : 0;
    TensorSpecs sums;
    *sums.Add() = layout_.tensors()[Statistic(layout_)];
    sums[0].set_shape(0, 2);  // One double.
    *sums.Add() = layout_.tensors()[Weights(layout_)];
    RETURN_IF_ERROR(client_->rounds().SetLayout(sums));
    RETURN_IF_ERROR(Want(Stand::WANT_JOURNAL));
    if (client_->parcel().purpose() == Parcel::JOURNAL) {
      process_.Compute();
      RETURN_IF_ERROR(Want(Stand::WANT_STATE));
    }
    const std::vector<Call> calls = Calls();
    for (const int64_t first = place_.call; place_.call < std::ssize(calls); ++place_.call) {
      const Call& call = calls[place_.call];
      if (!call.is_optional || place_.call == first || client_->team().must_meet())
        RETURN_IF_ERROR(Make(call));
    }
    return client_->connections().Leave();
  }

 private:
  static constexpr int kTable = 1;
  static constexpr int64_t kStreamBatch = 4;

  struct Call {
    Stand::Kind kind;
    int64_t index = 0;  // Of the step in its epoch.
    bool is_optional = false;
    bool needs_checkpoint = false;
  };
  struct Place {
    int64_t call = 0;
    // Of the round whose gradients wait on the servers.
    int64_t round = 0;
    int64_t samples = 0;
  };

  bool has_streams() const { return workload_.shards.size() > 1; }
  int64_t batch() const {
    return has_streams() ? kStreamBatch : client_->job().global_batch_size();
  }

  std::vector<Call> Calls() const {
    const proto::Job& job = client_->job();
    std::vector<Call> calls = {{Stand::START}};
    for (int epoch = 0, step = 0; epoch < job.num_epochs(); ++epoch) {
      for (int64_t index = 0; index * batch() < std::ranges::max(workload_.shards);
           ++index, ++step) {
        const bool is_due = job.checkpoint_steps() > 0 && step % job.checkpoint_steps() == 0;
        calls.insert(calls.end(),
                     {{Stand::STEP, index, index > 0 && !is_due}, {Stand::SUM, index}});
        if (workload_.has_table) calls.push_back({Stand::USE_TABLES});
      }
      calls.push_back({Stand::TRAINED});
      for (int pass = 0; pass < 2 && workload_.val_samples > 0; ++pass)
        calls.insert(calls.end(), {{Stand::VALIDATE}, {Stand::GATHER}, {Stand::VALIDATED}});
      calls.push_back(
          {.kind = Stand::END_EPOCH, .needs_checkpoint = epoch + 1 == job.num_epochs()});
    }
    calls.push_back({Stand::CLOSE});
    return calls;
  }

  // Those of all workers, or of this worker's stream.
  Range SamplesOf(const Call& call) const {
    if (call.kind == Stand::GATHER) return {0, workload_.val_samples};
    const int64_t size = workload_.shards[inputs_.shard];
    return {std::min(size, call.index * batch()), std::min(size, (call.index + 1) * batch())};
  }

  Stand StandOf(const Call& call) const {
    Stand stand;
    stand.set_kind(call.kind);
    stand.set_doing(Stand::Kind_Name(call.kind));
    stand.set_digest(static_cast<uint32_t>(place_.call));
    stand.set_needs_checkpoint(call.needs_checkpoint);
    stand.set_num_epochs(client_->job().num_epochs());
    stand.set_pools_metrics(true);
    stand.set_is_safe(std::ranges::count(std::array{Stand::STEP, Stand::VALIDATE, Stand::GATHER,
                                                    Stand::END_EPOCH, Stand::CLOSE},
                                         call.kind) > 0);
    if (call.kind == Stand::STEP || call.kind == Stand::SUM || call.kind == Stand::GATHER) {
      stand.set_has_streams(has_streams());
      stand.set_slices(static_cast<int>(
          has_streams() ? std::ssize(workload_.shards)
                        : std::min<int64_t>(SamplesOf(call).size(), client_->job().slices())));
    }
    if (IsRound(stand)) return stand;
    proto::Checksum& checksum = *stand.add_checksums();
    checksum.set_tensor("w");
    checksum.set_crc32c(static_cast<uint32_t>(absl::ComputeCrc32c(State()[1].view())));
    return stand;
  }

  proto::CheckIn CheckInOf(const Call& call) const {
    proto::CheckIn check_in;
    if (call.kind == Stand::SUM && workload_.has_table) {
      check_in.set_has_rows(true);
      check_in.set_oldest_rows(client_->call());
    } else if (call.kind == Stand::USE_TABLES) {
      check_in.mutable_work()->set_scale(1);
      proto::TableWork::Table& table = *check_in.mutable_work()->add_tables();
      table.set_tensor(kTable);
      table.add_calls(place_.round);
      table.add_weights(static_cast<double>(place_.samples));
      *table.mutable_optimizer() = OptimizerOf(client_->job(), client_->job().lr());
    }
    return check_in;
  }

  absl::Status Make(const Call& call) {
    const Stand stand = StandOf(call);
    RETURN_IF_ERROR(client_->Begin(stand, CheckInOf(call)));
    while (true) {
      ASSIGN_OR_RETURN(const ScriptClient::Event event, client_->Next());
      if (event.kind == ScriptClient::Event::kDone) break;
      if (event.kind == ScriptClient::Event::kTaken)
        return Failure("a member has been sent a parcel");
      RETURN_IF_ERROR(
          event.kind == ScriptClient::Event::kGive ? Give() : Compute(call, stand.slices(), event));
    }
    if (call.kind == Stand::SUM) Update();
    if (call.kind == (workload_.has_table ? Stand::USE_TABLES : Stand::SUM))
      client_->EndStep(client_->job().lr());
    return absl::OkStatus();
  }

  absl::Status Compute(const Call& call, int slices, const ScriptClient::Event& event) {
    const Range all = SamplesOf(call);
    const Range part =
        has_streams() ? Range{0, all.size()} : EvenPart(all.size(), slices, event.slice);
    inputs_.samples.resize(part.size());
    std::iota(inputs_.samples.begin(), inputs_.samples.end(), all.begin + part.begin);
    proto::RoundResult::Note note;
    if (part.empty()) {
      client_->EndSlice(note);
      return absl::OkStatus();
    }
    inputs_.rows.resize(workload_.has_table ? kRows.size() * kWidth : 0);
    if (workload_.has_table) RETURN_IF_ERROR(client_->PullRows(kTable, kRows, inputs_.rows));
    process_.Compute();
    const float factor = inputs_.Factor();
    const auto record = [&](std::string_view name, double sum) {
      proto::Metric& metric = *note.add_metrics();
      metric.set_name(name);
      metric.set_sum(sum);
      metric.set_count(static_cast<double>(part.size()));
    };
    record("squares", inputs_.SumOf(1));
    note.set_samples(part.size());
    if (call.kind == Stand::GATHER) {
      record("loss", factor);  // It shows which weights were seen.
    } else {
      note.set_weight(static_cast<double>(part.size()));
      note.set_loss(inputs_.SumOf(0));
      if (workload_.has_table)
        client_->PushRows(kTable, inputs_.RowToPush(), std::vector(kWidth, factor / 4));
      const double move = (factor - inputs_.statistic) / 2;
      RETURN_IF_ERROR(client_->Write(1, inputs_.weights.data(), factor));
      RETURN_IF_ERROR(client_->Write(0, &move, note.weight()));
    }
    if (event.is_compared) {
      proto::Sample sample;
      sample.add_values(factor);
      client_->Compare(sample);
    }
    client_->EndSlice(note);
    return absl::OkStatus();
  }

  void Update() {
    place_.round = client_->call() - 1;
    place_.samples = 0;
    for (const auto& note : client_->rounds().result().rest.notes())
      place_.samples += note.samples();
    const auto weight = static_cast<double>(place_.samples);
    double move = 0;
    client_->rounds().ReadMean(0, weight, &move, /*adds=*/false);
    inputs_.statistic += static_cast<float>(move);
    client_->rounds().ReadMean(1, -10 * weight, inputs_.weights.data(), /*adds=*/true);
  }

  // Named as in kNames.
  static constexpr std::array<const char*, 3> kNames = {"mean", "w", "lockstep:place"};
  std::vector<Bytes> State() const {
    return {Bytes(&inputs_.statistic, sizeof(float), nullptr),
            Bytes(inputs_.weights.data(), kWeights * sizeof(float), nullptr),
            Bytes(&place_, sizeof(place_), nullptr)};
  }

  absl::Status Give() {
    const Parcel::Purpose purpose = client_->parcel().purpose();
    std::vector<Bytes> tensors = State();
    tensors.resize(purpose == Parcel::JOURNAL ? 0 : purpose == Parcel::MODEL ? 2 : 3);
    Parcel parcel;
    for (size_t i = 0; i < tensors.size(); ++i) {
      Parcel::Tensor& tensor = *parcel.add_tensors();
      tensor.set_name(kNames[i]);
      tensor.set_dtype("F32");
      tensor.add_shape(std::ssize(tensors[i].floats()));
      if (purpose == Parcel::CHECKPOINT)
        tensor.set_file(i < 2 ? "model.safetensors" : "script.safetensors");
    }
    if (workload_.has_table && purpose >= Parcel::CHECKPOINT)
      parcel.set_table_moments(purpose == Parcel::MODEL ? 0 : 2);
    return client_->Offer(parcel, tensors);
  }

  absl::Status Want(Stand::Kind kind) {
    Stand stand;
    stand.set_kind(kind);
    RETURN_IF_ERROR(client_->Begin(stand));
    RETURN_IF_ERROR(client_->Next().status());
    const std::array<void*, 3> targets = {&inputs_.statistic, inputs_.weights.data(), &place_};
    for (int i = 0; i < client_->parcel().tensors_size(); ++i) {
      const auto own =
          std::ranges::find(kNames, client_->parcel().tensors(i).name()) - kNames.begin();
      std::ranges::copy(client_->TakeTensor(i).view(), static_cast<char*>(targets.at(own)));
    }
    return absl::OkStatus();
  }

  const SimulatedWorkload& workload_;
  const Layout& layout_;
  WorkerProcess& process_;
  std::unique_ptr<ScriptClient> client_;
  Inputs inputs_;
  Place place_;
};

// Workers push different numbers of times. All values are exact in float32, in any order.
class KeyProgram {
 public:
  KeyProgram(const SimulatedWorkload& workload, WorkerProcess& process)
      : workload_(workload), process_(process) {}

  absl::Status Run() {
    ASSIGN_OR_RETURN(client_, KeyClient::Join(process_.Connect(), ""));
    for (const char* key : {"sum", "w"})
      RETURN_IF_ERROR(client_->Init(key, {size_}, std::vector<float>(size_, client_->rank() + 8)));
    RETURN_IF_ERROR(client_->InitRows("table", kRows.back() + 1, kWidth, 0, 0));
    if (client_->setup().job().kv_store() != "dist_async") RETURN_IF_ERROR(Sum());
    RETURN_IF_ERROR(Optimize());
    return client_->Leave();
  }

 private:
  static int RoundsOf(int rank) { return 2 + rank % 3; }

  absl::Status Finish(const absl::StatusOr<KeyClient::Handle>& handle) {
    return handle.ok() ? client_->queue().Await(*handle) : handle.status();
  }

  static absl::Status Expect(const std::vector<float>& values, float expected) {
    const auto wrong = std::ranges::find_if(values, [&](float value) { return value != expected; });
    return wrong == values.end() ? absl::OkStatus()
                                 : Failure("pulled ", *wrong, ", not ", expected);
  }

  absl::Status Sum() {
    std::vector<float> out(size_);
    for (int round = 0; round < RoundsOf(client_->rank()); ++round) {
      process_.Compute();
      const char* key = workload_.deadlocks && client_->rank() == 1 ? "w" : "sum";
      const std::vector<float> values(size_, client_->rank() + round);
      RETURN_IF_ERROR(Finish(client_->Start({key, values, /*pulls=*/true, out})));
      int expected = 0;
      for (int rank = 0; rank < client_->setup().num_workers(); ++rank)
        expected += round < RoundsOf(rank) ? rank + round : 0;
      RETURN_IF_ERROR(Expect(out, expected));
    }
    return client_->Barrier().status();
  }

  absl::Status Optimize() {
    proto::Optimizer sgd;
    sgd.set_lr(0.5);
    sgd.set_epsilon(1);
    RETURN_IF_ERROR(client_->SetOptimizer(sgd));
    std::vector<float> values(size_, 1);
    std::vector<float> rows(kRows.size() * kWidth, 1);
    for (int round = 0; round < RoundsOf(client_->rank()); ++round) {
      process_.Compute();
      RETURN_IF_ERROR(client_->Start({"w", values}).status());
      RETURN_IF_ERROR(client_->PushRows("table", kRows, rows, 0).status());
    }
    RETURN_IF_ERROR(client_->Barrier().status());
    float moved = 0;
    for (int rank = 0; rank < client_->setup().num_workers(); ++rank)
      moved += RoundsOf(rank) / 2.0F;
    RETURN_IF_ERROR(Finish(client_->Start({"w", {}, /*pulls=*/true, values})));
    RETURN_IF_ERROR(Expect(values, 8 - moved));
    RETURN_IF_ERROR(Finish(client_->PullRows("table", kRows, rows, 0)));
    return Expect(rows, -moved);
  }

  const SimulatedWorkload& workload_;
  const int64_t size_ = workload_.has_large_key ? Layout::kMaxChunkValues + 5 : 37;
  WorkerProcess& process_;
  std::unique_ptr<KeyClient> client_;
};

}  // namespace

Layout LayoutOf(const SimulatedWorkload& workload) {
  TensorSpecs tensors;
  const auto add = [&](std::string_view name, TensorSpec::Kind kind, const Shape& shape) {
    TensorSpec* tensor = tensors.Add();
    tensor->set_name(name);
    tensor->set_kind(kind);
    tensor->mutable_shape()->Assign(shape.begin(), shape.end());
    return tensor;
  };
  const bool is_native = workload.kind == proto::Ready::NATIVE;
  add("loss", TensorSpec::METRIC, {});
  if (is_native) add("squares", TensorSpec::METRIC, {});
  TensorSpec* statistic = add("mean", TensorSpec::STATISTIC, {1});
  if (is_native) statistic->set_momentum(0.5);
  add("w", TensorSpec::WEIGHT, {kWeights})->set_uniform_bound(1);
  if (workload.has_table)
    add("table", TensorSpec::TABLE, {kRows.back() + 1, kWidth})->set_constant(0.5);
  return *Layout::Make(tensors);
}

std::array<double, 2> MetricsOfSample(int shard, int64_t sample) {
  // A multiple of 12, so that the mean over a slice of up to 4 samples is exact.
  const int64_t number = (1 + sample + 17 * shard) % 61;
  return {static_cast<double>(12 * number), static_cast<double>(number * number)};
}

absl::Status RunProgram(const SimulatedWorkload& workload, const Layout& layout,
                        WorkerProcess& process) {
  if (workload.kind == proto::Ready::KEYS) return KeyProgram(workload, process).Run();
  return workload.kind == proto::Ready::NATIVE ? NativeProgram(workload, layout, process).Run()
                                               : ScriptProgram(workload, layout, process).Run();
}

}  // namespace lockstep
