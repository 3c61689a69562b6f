#include "server/driver.h"

#include <glog/logging.h>

#include "base/clock.h"
#include "base/host.h"
#include "job/job.h"
#include "kvstore/tensor_socket.h"
#include "net/address.h"
#include "net/scheduler_link.h"
#include "server/worker_port.h"

namespace lockstep {
namespace {

using proto::Control;

class Driver {
 public:
  Driver(const NodeOptions& options, Network& network, Uplink link)
      : options_(options), network_(network), link_(std::move(link)) {}

  absl::StatusOr<int> Run() {
    link_.Send(Registration(proto::SERVER, options_));
    while (true) {
      Control message;
      while (const std::optional<Packet> packet = link_.Receive(message)) {
        if (message.has_stop()) {
          SendHeartbeat();  // For the final status.
          return ExitStatusAfter(message.stop(), options_);
        }
        if (const absl::Status status = OnControl(message, packet->payload); !status.ok()) {
          *effects_.to_scheduler.emplace_back().message.mutable_failure() = OutcomeOf(status);
        }
        Flush();
      }
      if (link_.TakeHeartbeatTurn()) {
        RETURN_IF_ERROR(link_.Check());
        SendHeartbeat();
      }
      // One busy worker must not keep the heartbeat from being sent.
      while (port_ && link_.UntilHeartbeat() > absl::ZeroDuration() && port_->ReceiveOne(effects_))
        Flush();
      std::vector<Socket*> sockets = {&link_.socket()};
      if (port_) sockets.push_back(&port_->socket());
      const absl::Time before = MonotonicNow();
      Socket::Wait(sockets, {}, link_.UntilHeartbeat());
      waiting_ += MonotonicNow() - before;
    }
  }

 private:
  absl::Status OnControl(const Control& message, const Bytes& payload) {
    if (message.has_welcome() && !rank_) return OnWelcome(message.welcome());
    if (message.has_setup() && listener_) return OnSetup(message.setup());
    if (core_ && !message.has_heartbeat())
      core_->OnControl(message, payload, MonotonicNow(), effects_);
    return absl::OkStatus();
  }

  // The job says whether tensors are encrypted, so only now can the server listen.
  absl::Status OnWelcome(const proto::Welcome& welcome) {
    rank_ = welcome.rank();
    link_.set_silence_timeout(NodeTimeout(welcome.job()));
    ASSIGN_OR_RETURN(const Placement placement,
                     ChoosePlacement(options_.node_host, options_.interface,
                                     options_.scheduler_host, link_.address()));
    ASSIGN_OR_RETURN(listener_, Socket::Listen(network_, placement.listen, 0,
                                               TensorSocketOptions(welcome.job())));
    LOG(INFO) << "server " << *rank_ << " listens at "
              << Endpoint(placement.listen.empty() ? "*" : placement.listen, listener_->port());
    proto::Address& address = *effects_.to_scheduler.emplace_back().message.mutable_listening();
    address.set_host(placement.advertise);
    address.set_port(listener_->port());
    return absl::OkStatus();
  }

  absl::Status OnSetup(const proto::Setup& setup) {
    if (*rank_ < 0 || *rank_ >= setup.servers_size())
      return Failure("the setup leaves this server out");
    ASSIGN_OR_RETURN(Layout layout, Layout::Make(setup.tensors()));
    const size_t bytes = Store::ValuesNeeded(layout, *rank_, setup.servers_size()) * sizeof(float);
    ASSIGN_OR_RETURN(weights_, Segment::Make(bytes, setup.job().transport() != proto::Job::tcp));
    core_.emplace(setup, std::move(layout), *rank_, weights_->floats(), weights_->bytes());
    port_.emplace(setup, *std::exchange(listener_, std::nullopt), *weights_, *core_);
    effects_.to_scheduler.emplace_back().message.mutable_set_up()->set_why_no_shared_memory(
        weights_->why_private());
    start_ = MonotonicNow();
    waiting_ = absl::ZeroDuration();
    return absl::OkStatus();
  }

  void SendHeartbeat() {
    proto::Heartbeat progress;
    if (core_) {
      core_->FlushReports(effects_);
      progress = core_->Progress();
      port_->AddCounts(progress);
      progress.set_waiting_seconds(absl::ToDoubleSeconds(waiting_));
      progress.set_compute_seconds(absl::ToDoubleSeconds(MonotonicNow() - start_ - waiting_));
    }
    progress.set_peak_memory_bytes(PeakMemoryBytes());
    *effects_.to_scheduler.emplace_back().message.mutable_heartbeat() = progress;
    Flush();
  }

  void Flush() {
    for (const auto& send : effects_.to_workers) port_->Send(send);
    for (auto& [message, payload] : effects_.to_scheduler) link_.Send(std::move(message), payload);
    effects_.to_workers.clear();
    effects_.to_scheduler.clear();
  }

  const NodeOptions& options_;
  Network& network_;
  Uplink link_;
  std::optional<int> rank_;
  std::optional<Socket> listener_;  // From the welcome until the port takes it.
  std::optional<Segment> weights_;
  std::optional<ServerCore> core_;
  std::optional<WorkerPort> port_;
  ServerCore::Effects effects_;
  absl::Time start_;
  absl::Duration waiting_;
};

}  // namespace

absl::StatusOr<int> RunServer(const NodeOptions& options) {
  FlushDenormalsOnThisThread();
  Network network(options.secret);
  ASSIGN_OR_RETURN(Uplink link, ConnectToScheduler(network, options));
  return Driver(options, network, std::move(link)).Run();
}

}  // namespace lockstep
