// The native worker's program: it opens the data and the devices, and follows the scheduler.

#include <glog/logging.h>

#include <ranges>

#include "client/job_connections.h"
#include "engine/hardware.h"
#include "engine/statistics.h"
#include "job/environment.h"
#include "job/job.h"
#include "net/protocol.h"
#include "protocol/outcome.h"
#include "worker/trainer.h"

namespace lockstep {
namespace {

using proto::Control;

// Everything that a worker holds. It outlives the work, so that a failure is reported before the
// connections close and make the others suspect the network.
class Worker {
 public:
  explicit Worker(Connections& connections) : connections_(connections) {}

  // Always returns an error, which is Cancelled once the job has ended.
  absl::Status Work() {
    RETURN_IF_ERROR(connections_.AwaitWelcome());
    RETURN_IF_ERROR(GetReady());
    while (true) {
      ASSIGN_OR_RETURN(const Control instruction, client_.AwaitInstruction());
      if (const absl::Status status = Follow(instruction); !absl::IsAborted(status))
        RETURN_IF_ERROR(status);
    }
  }

 private:
  absl::Status Follow(const Control& instruction) {
    if (instruction.has_setup()) connections_.meter().SetActivity(proto::Heartbeat::STARTING);
    if (instruction.has_setup() && !trainer_) RETURN_IF_ERROR(MakeTrainer(instruction.setup()));
    RETURN_IF_ERROR(client_.Follow(instruction));
    if (instruction.has_open_shard() && trainer_) AdoptShard(instruction.open_shard());
    if (!client_.plan().has_generation()) return absl::OkStatus();
    RETURN_IF_ERROR(trainer_->Run());
    connections_.meter().SetActivity(proto::Heartbeat::IDLE);
    Control message;  // For the log's closing lines.
    *message.mutable_heartbeat() = connections_.meter().ReadWithUsage();
    connections_.Tell(std::move(message));
    return absl::OkStatus();
  }

  // As the shard is by itself. Its fingerprints do not depend on what the other shards hold.
  absl::Status OpenShard(int number, proto::Shard& shard) {
    shard.set_number(number);
    ASSIGN_OR_RETURN(Problem problem, Problem::ForTraining(job(), number, *model_));
    shard.set_train_samples(problem.train.size());
    shard.set_val_samples(problem.val.size());
    for (const Source* source : {&problem.train, &problem.val}) {
      if (source->dataset == nullptr) continue;
      // Validation data has the columns of the shard beside it, in that one's order.
      const bool any_order = source == &problem.val && IsSharded(job().data_train());
      ASSIGN_OR_RETURN(const uint32_t fingerprint, Fingerprint(*source->dataset, any_order));
      source == &problem.train ? shard.set_train_fingerprint(fingerprint)
                               : shard.set_val_fingerprint(fingerprint);
    }
    LOG(INFO) << "worker " << connections_.welcome().rank() << " has opened "
              << problem.train.size() << " training samples";
    shards_.emplace(number, std::move(problem));
    return absl::OkStatus();
  }

  // Gives a shard the fields of the whole job: its shapes, classes, columns and scaling.
  absl::Status Settle(int number) {
    Problem& problem = shards_.at(number);
    const auto has_names = [](const proto::Field& field) { return !field.classes().empty(); };
    if (IsSharded(job().data_train()) && std::ranges::any_of(fields_, has_names)) {
      ASSIGN_OR_RETURN(problem, Problem::ForTraining(job(), number, *model_, fields_));
    }
    return problem.graph && !job().standardize() ? absl::OkStatus() : problem.Bind(fields_);
  }

  const proto::Job& job() const { return connections_.welcome().job(); }

  void AdoptShard(int number) {
    connections_.meter().SetActivity(proto::Heartbeat::DATA);
    Control message;
    proto::Shard& shard = *message.mutable_shard_opened();
    const bool is_new = !shards_.contains(number);
    absl::Status status = OpenShard(number, shard);
    if (status.ok() && is_new) status = Settle(number);
    if (!status.ok() && is_new) shards_.erase(number);
    if (!status.ok()) shard.set_problem(status.message());
    connections_.Tell(std::move(message));
  }

  absl::Status GetReady() {
    const proto::Welcome& welcome = connections_.welcome();
    if (welcome.shards().empty()) return Failure("the scheduler has named no data");
    ASSIGN_OR_RETURN(hardware_, Hardware::Find(welcome.job()));
    ASSIGN_OR_RETURN(model_, LoadModel(welcome.job(), welcome.has_model_text()
                                                          ? std::optional(welcome.model_text())
                                                          : std::nullopt));
    Control message;
    proto::Ready& ready = *message.mutable_ready();
    ready.set_device(hardware_.Description(welcome.job()));
    for (const Gpu& gpu : hardware_.gpus()) ready.add_gpu_ids(gpu.id);
    for (const std::string& note : hardware_.Notes(welcome.job())) ready.add_notes(note);
    for (const int number : welcome.shards()) {
      proto::Shard& shard = *ready.add_shards();
      RETURN_IF_ERROR(OpenShard(number, shard));
      Problem& problem = shards_.at(number);
      for (const Source* source : {&problem.train, &problem.val}) {
        if (source->dataset)
          ready.mutable_notes()->Add(source->dataset->notes.begin(), source->dataset->notes.end());
      }
      // An empty shard has no fields of its own, and is bound once the scheduler has named them.
      if (problem.train.size() == 0) continue;
      *ready.mutable_fields() = problem.train.fields();
      RETURN_IF_ERROR(problem.Bind(ready.fields()));
      RETURN_IF_ERROR(CheckMapsStay(job(), problem));
      for (const std::string& warning : FindUnusedInputs(problem)) ready.add_notes(warning);
      ASSIGN_OR_RETURN(*shard.mutable_fields(), MeasureFields(job(), problem));
      if (const std::optional<std::string> warning = FindUnscaled(job(), problem)) {
        ready.add_notes(*warning);
        ready.set_is_unscaled(true);
      }
      *ready.mutable_tensors() = problem.graph->tensors;
      ready.set_model_name(problem.graph->name);
      ready.set_model_fingerprint(Fingerprint(*model_));
    }
    connections_.Tell(std::move(message));
    return absl::OkStatus();
  }

  absl::Status MakeTrainer(const proto::Setup& setup) {
    fields_ = setup.fields();
    for (const int number : std::views::keys(shards_)) RETURN_IF_ERROR(Settle(number));
    const Graph& graph = *shards_.begin()->second.graph;
    ASSIGN_OR_RETURN(layout_, Layout::Make(graph.tensors, setup.job().slices()));
    const auto warn = [this](const std::string& text) {
      Control message;
      message.set_warning(text);
      connections_.Tell(std::move(message));
    };
    ASSIGN_OR_RETURN(devices_, hardware_.Open(setup.job(), setup.gpus(), warn));
    trainer_.emplace(Trainer::Parts{connections_, client_, std::max(1, setup.data_threads()), graph,
                                    shards_, layout_, devices_});
    return absl::OkStatus();
  }

  Connections& connections_;
  std::optional<ModelFile> model_;
  std::map<int, Problem> shards_;
  google::protobuf::RepeatedPtrField<proto::Field> fields_;  // As the scheduler has named them.
  Layout layout_;
  Hardware hardware_;
  PlanClient client_{connections_, layout_};
  std::vector<std::unique_ptr<Device>> devices_;  // After the client, whose memory they pin.
  std::optional<Trainer> trainer_;
};

absl::StatusOr<int> RunWorker(const NodeOptions& options) {
  Hardware::PrepareProcess();
  ASSIGN_OR_RETURN(const auto connections, JobConnections::Open(options, /*owns_process=*/true));
  Worker worker(*connections);
  absl::Status status = worker.Work();
  Control message;
  *message.mutable_failure() = OutcomeOf(status);
  connections->Tell(std::move(message));
  if (const auto outcome = connections->AwaitEnd(NodeTimeout(options.job) + kTimeForTakeover))
    return outcome->exit_status();
  return status;
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) {
  return lockstep::NodeMain("worker", argc, argv, lockstep::RunWorker);
}
