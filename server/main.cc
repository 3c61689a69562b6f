// The server's program: it joins a service to its sockets and the clock.

#include <glog/logging.h>

#include "base/clock.h"
#include "base/host.h"
#include "job/environment.h"
#include "job/job.h"
#include "net/address.h"
#include "node/meter.h"
#include "node/scheduler_link.h"
#include "node/sigterm.h"
#include "node/tensor_socket.h"
#include "server/services.h"
#include "server/worker_port.h"
#include "store/work_sharing.h"

namespace lockstep {
namespace {

using proto::Control;

class Driver {
 public:
  Driver(const NodeOptions& options, Network& network, SchedulerLink link)
      : options_(options), network_(network), link_(std::move(link)) {}

  absl::StatusOr<int> Run() {
    const SigtermDelay delay;
    link_.Send(Registration(proto::SERVER, options_));
    while (true) {
      Control message;
      while (const std::optional<Bytes> payload = link_.Receive(message)) {
        if (message.has_stop()) {
          SendHeartbeat();  // For the final status.
          return ExitStatusAfter(message.stop(), options_);
        }
        if (const absl::Status status = OnControl(message, *payload); !status.ok())
          *effects_.Tell().mutable_failure() = OutcomeOf(status);
        Flush();
        if (!link_.uplink().TakeHeartbeatTurn()) continue;
        // While a large model is loaded or saved, the scheduler's messages may never pause.
        SendHeartbeat();
        ServeWorkers();
      }
      if (link_.uplink().TakeHeartbeatTurn()) {
        RETURN_IF_ERROR(link_.Check());
        if (has_overflowed_) return Failure("the scheduler takes no more messages");
        SendHeartbeat();
      }
      ServeWorkers();
      std::vector<Socket*> sockets = link_.Sockets();
      if (port_) sockets.push_back(&port_->socket());
      if (service_) meter_.SetActivity(proto::Heartbeat::WAITING);
      Socket::Wait(sockets, port_ ? port_->ShortcutDescriptors() : std::vector<int>(),
                   link_.uplink().UntilHeartbeat());
      if (service_) meter_.SetActivity(proto::Heartbeat::COMPUTE);
    }
  }

 private:
  absl::Status OnControl(const Control& message, const Bytes& payload) {
    if (message.has_welcome() && !port_) return OnWelcome(message.welcome());
    if (message.has_setup() && port_) return OnSetup(message.setup());
    if (!service_ || message.has_heartbeat()) return absl::OkStatus();
    if (message.has_plan()) port_->Fence(message.plan().lost_incarnations());
    service_->OnControl(message, payload, MonotonicNow());
    if (message.has_worker_left()) SendHeartbeat();  // For the log's closing lines.
    return absl::OkStatus();
  }

  // The job says whether tensors are encrypted, so only now can the server listen.
  absl::Status OnWelcome(const proto::Welcome& welcome) {
    link_.uplink().set_silence_timeout(NodeTimeout(welcome.job()));
    if (welcome.job().trace()) meter_.StartTracing();
    ASSIGN_OR_RETURN(const Placement placement,
                     ChoosePlacement(options_.node_host, options_.interface,
                                     options_.scheduler_host, link_.uplink().address()));
    ASSIGN_OR_RETURN(Socket socket, Socket::Listen(network_, placement.listen, 0,
                                                   TensorSocketOptions(welcome.job())));
    LOG(INFO) << "server " << welcome.rank() << " listens at "
              << Endpoint(placement.listen.empty() ? "*" : placement.listen, socket.port());
    proto::Address& address = *effects_.Tell().mutable_listening();
    address.set_host(placement.advertise);
    address.set_port(socket.port());
    port_.emplace(std::move(socket));
    return absl::OkStatus();
  }

  absl::Status OnSetup(const proto::Setup& setup) {
    if (setup.place() < 0 || setup.place() >= setup.servers_size())
      return Failure("the setup leaves this server out");
    port_->Serve(0, nullptr);
    service_.reset();  // First, so that two of them never hold memory at once.
    ASSIGN_OR_RETURN(service_, MakeService(setup));
    port_->Serve(setup.generation(), service_.get());
    proto::SetUp& report = *effects_.Tell().mutable_set_up();
    report.set_generation(setup.generation());
    report.set_why_no_shared_memory(service_->memory().why_private());
    return absl::OkStatus();
  }

  // One busy worker must not keep the heartbeat from being sent, or the scheduler waiting.
  void ServeWorkers() {
    const absl::Time turn_end =
        MonotonicNow() + std::min(link_.uplink().UntilHeartbeat(), absl::Milliseconds(5));
    while (port_ && MonotonicNow() < turn_end && port_->ReceiveOne()) Flush();
  }

  void SendHeartbeat() {
    proto::Heartbeat progress = meter_.ReadWithUsage();
    if (SigtermDelay::HasArrived()) progress.set_got_sigterm(true);
    if (service_) {
      progress.MergeFrom(service_->Progress());
      meter_.SetStep(progress.step());
      port_->AddCounts(progress);
    }
    *effects_.Tell().mutable_heartbeat() = std::move(progress);
    Flush();
  }

  void Flush() {
    if (service_) CarryOut(service_->effects);
    CarryOut(effects_);
  }

  void CarryOut(ServerEffects& effects) {
    for (const auto& send : effects.to_workers) port_->Send(send);
    for (auto& [message, payload] : effects.to_scheduler)
      has_overflowed_ = has_overflowed_ || !link_.Send(std::move(message), payload);
    effects.to_workers.clear();
    effects.to_scheduler.clear();
  }

  const NodeOptions& options_;
  Network& network_;
  SchedulerLink link_;
  Meter meter_;
  std::unique_ptr<Service> service_;
  std::optional<WorkerPort> port_;
  ServerEffects effects_;
  bool has_overflowed_ = false;  // A message to the scheduler found no room, so none may follow.
};

absl::StatusOr<int> RunServer(const NodeOptions& options) {
  FlushDenormalsOnThisThread();
  // More would only wait for memory.
  constexpr int kMostCores = 4;
  WorkSharing sharing(std::min(UsableCores(), kMostCores) - 1);
  Network network(options.secret);
  ASSIGN_OR_RETURN(SchedulerLink link, SchedulerLink::Connect(network, options));
  return Driver(options, network, std::move(link)).Run();
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) {
  return lockstep::NodeMain("server", argc, argv, lockstep::RunServer);
}
