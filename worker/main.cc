// The native worker's program: it opens the data and the devices, and follows the scheduler.

#include <glog/logging.h>

#include "client/job_connections.h"
#include "engine/hardware.h"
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

  // An empty shard has no fields of its own, and is bound once the scheduler has named them.
  absl::Status OpenShard(int number, proto::Shard& shard) {
    shard.set_number(number);
    ASSIGN_OR_RETURN(Problem problem,
                     Problem::ForTraining(connections_.welcome().job(), number, *model_));
    if (problem.train.size() > 0 || trainer_)
      RETURN_IF_ERROR(problem.Bind(trainer_ ? fields_ : problem.train.fields()));
    shard.set_train_samples(problem.train.size());
    shard.set_val_samples(problem.val.size());
    for (const Source* source : {&problem.train, &problem.val}) {
      if (source->dataset == nullptr) continue;
      ASSIGN_OR_RETURN(const uint32_t fingerprint, Fingerprint(*source->dataset));
      source == &problem.train ? shard.set_train_fingerprint(fingerprint)
                               : shard.set_val_fingerprint(fingerprint);
    }
    LOG(INFO) << "worker " << connections_.welcome().rank() << " has opened "
              << problem.train.size() << " training samples";
    shards_.emplace(number, std::move(problem));
    return absl::OkStatus();
  }

  void AdoptShard(int number) {
    connections_.meter().SetActivity(proto::Heartbeat::DATA);
    Control message;
    const absl::Status status = OpenShard(number, *message.mutable_shard_opened());
    if (!status.ok()) message.mutable_shard_opened()->set_problem(status.message());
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
      RETURN_IF_ERROR(OpenShard(number, *ready.add_shards()));
      const Problem& problem = shards_.at(number);
      for (const Source* source : {&problem.train, &problem.val}) {
        if (source->dataset)
          ready.mutable_notes()->Add(source->dataset->notes.begin(), source->dataset->notes.end());
      }
      if (!problem.graph) continue;
      *ready.mutable_fields() = problem.train.fields();
      *ready.mutable_tensors() = problem.graph->tensors;
      ready.set_model_name(problem.graph->name);
      ready.set_model_fingerprint(Fingerprint(*model_));
    }
    connections_.Tell(std::move(message));
    return absl::OkStatus();
  }

  absl::Status MakeTrainer(const proto::Setup& setup) {
    fields_ = setup.fields();
    for (auto& [number, problem] : shards_) {
      if (!problem.graph) RETURN_IF_ERROR(problem.Bind(fields_));
    }
    const Graph& graph = *shards_.begin()->second.graph;
    ASSIGN_OR_RETURN(layout_, Layout::Make(graph.tensors));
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
