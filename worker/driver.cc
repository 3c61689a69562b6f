#include "worker/driver.h"

#include <glog/logging.h>

#include "feed/hardware.h"
#include "job/job.h"
#include "kvstore/plan.h"
#include "net/scheduler_link.h"
#include "worker/trainer.h"

namespace lockstep {
namespace {

using proto::Control;

absl::StatusOr<Control> Expect(Control::BodyCase body, ControlThread& control) {
  while (true) {
    ASSIGN_OR_RETURN(Control message, control.Next());
    if (message.body_case() == body) return message;
    LOG(WARNING) << "dropped a message of the scheduler that came out of turn";
  }
}

absl::StatusOr<Control> ReadyMessage(const Hardware& hardware, Problem& problem) {
  Control message;
  proto::Ready& ready = *message.mutable_ready();
  if (problem.train.size() > 0) {
    *ready.mutable_fields() = problem.train.fields();
    RETURN_IF_ERROR(problem.Bind(ready.fields()));
    *ready.mutable_tensors() = problem.graph->tensors;
    ready.set_model_name(problem.graph->name);
  }
  ready.set_device(hardware.Description());
  for (const Gpu& gpu : hardware.gpus()) ready.add_gpu_ids(gpu.id);
  if (!hardware.reason().empty()) ready.add_notes(hardware.reason());
  ready.set_train_samples(problem.train.size());
  ready.set_val_samples(problem.val.size());
  for (const Source* source : {&problem.train, &problem.val}) {
    if (source->dataset == nullptr) continue;
    ASSIGN_OR_RETURN(const uint32_t fingerprint, Fingerprint(*source->dataset));
    source == &problem.train ? ready.set_train_fingerprint(fingerprint)
                             : ready.set_val_fingerprint(fingerprint);
    ready.mutable_notes()->Add(source->dataset->notes.begin(), source->dataset->notes.end());
  }
  return message;
}

// Everything that a worker holds. It outlives the work, so that a failure is reported before the
// connections close and make the others suspect the network.
class Worker {
 public:
  Worker(Network& network, std::string scheduler_address, ControlThread& control, Meter& meter)
      : network_(network),
        scheduler_address_(std::move(scheduler_address)),
        control_(control),
        meter_(meter) {}

  // Returns only with an error, if only that the job has ended.
  absl::Status Work() {
    ASSIGN_OR_RETURN(const Control welcome, Expect(Control::kWelcome, control_));
    RETURN_IF_ERROR(OpenProblem(welcome.welcome()));
    ASSIGN_OR_RETURN(setup_, Expect(Control::kSetup, control_));
    RETURN_IF_ERROR(SetUp(setup_.setup(), welcome.welcome().rank()));
    while (true) {
      meter_.SetActivity(proto::Heartbeat::IDLE);
      ASSIGN_OR_RETURN(const Control message, Expect(Control::kPlan, control_));
      RETURN_IF_ERROR(CheckPlan(message.plan(), welcome.welcome().num_workers()));
      RETURN_IF_ERROR(trainer_->Run(message.plan()));
    }
  }

 private:
  absl::Status OpenProblem(const proto::Welcome& welcome) {
    ASSIGN_OR_RETURN(hardware_, Hardware::Find(welcome.job()));
    ASSIGN_OR_RETURN(
        ModelFile model,
        LoadModel(welcome.job(),
                  welcome.has_model_text() ? std::optional(welcome.model_text()) : std::nullopt));
    ASSIGN_OR_RETURN(problem_,
                     Problem::ForTraining(welcome.job(), welcome.rank(), std::move(model)));
    ASSIGN_OR_RETURN(Control ready, ReadyMessage(hardware_, problem_));
    LOG(INFO) << "worker " << welcome.rank() << " has opened " << problem_.train.size()
              << " training samples";
    control_.Send(std::move(ready));
    meter_.SetActivity(proto::Heartbeat::IDLE);
    return absl::OkStatus();
  }

  absl::Status SetUp(const proto::Setup& setup, int rank) {
    if (rank < 0 || rank >= setup.worker_incarnations_size() || setup.servers().empty())
      return Failure("the setup leaves this worker out");
    meter_.SetActivity(proto::Heartbeat::STARTING);
    if (!problem_.graph) RETURN_IF_ERROR(problem_.Bind(setup.fields()));
    ASSIGN_OR_RETURN(layout_, Layout::Make(problem_.graph->tensors));
    ASSIGN_OR_RETURN(devices_, hardware_.Open(setup.job(), setup.gpus()));
    ASSIGN_OR_RETURN(client_, Client::Connect(network_, layout_, setup, rank, scheduler_address_));
    trainer_.emplace(
        Trainer::Parts{setup.job(), rank, problem_, layout_, devices_, *client_, control_, meter_});
    Control message;
    *message.mutable_set_up() = client_->report();
    control_.Send(std::move(message));
    return absl::OkStatus();
  }

  Network& network_;
  const std::string scheduler_address_;
  ControlThread& control_;
  Meter& meter_;
  Problem problem_;
  Control setup_;
  Layout layout_;
  Hardware hardware_;
  std::unique_ptr<Client> client_;
  std::vector<std::unique_ptr<Device>> devices_;  // After the client, whose memory they pin.
  std::optional<Trainer> trainer_;
};

}  // namespace

absl::StatusOr<int> RunWorker(const NodeOptions& options) {
  Network network(options.secret);
  ASSIGN_OR_RETURN(Uplink link, ConnectToScheduler(network, options));
  const std::string scheduler_address = link.address();
  Meter meter;
  ControlThread control(std::move(link), options, meter);
  Worker worker(network, scheduler_address, control, meter);
  absl::Status status = worker.Work();
  // If a server has died, the scheduler is about to say so, and knows more.
  const absl::Duration patience =
      absl::IsInvalidArgument(status) ? absl::ZeroDuration() : absl::Milliseconds(500);
  if (const std::optional<int> exit_status = control.AwaitEnd(patience)) return *exit_status;
  Control message;
  *message.mutable_failure() = OutcomeOf(status);
  control.Send(std::move(message));
  if (const std::optional<int> exit_status = control.AwaitEnd(NodeTimeout(options.job)))
    return *exit_status;
  return status;
}

}  // namespace lockstep
