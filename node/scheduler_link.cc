#include "node/scheduler_link.h"

#include <glog/logging.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/host.h"
#include "base/limits.h"
#include "base/text.h"
#include "job/job.h"
#include "net/address.h"
#include "protocol/cargo.h"

namespace lockstep {

absl::StatusOr<SchedulerLink> SchedulerLink::Connect(Network& network, const NodeOptions& options) {
  ASSIGN_OR_RETURN(
      Uplink uplink,
      Uplink::Connect(network, Uplink::Head::kScheduler, options.scheduler_host,
                      options.scheduler_port, StartTimeout(options.job), NodeTimeout(options.job)));
  return SchedulerLink(network, std::move(uplink));
}

bool SchedulerLink::Send(proto::Control message, const Bytes& payload) {
  if (!IsCargo(message)) return uplink_.Send(std::move(message));
  // Without the connection, this node has reported a failure.
  return !cargo_ || cargo_->Send("", message, payload) == SendResult::kQueued;
}

std::optional<Bytes> SchedulerLink::Receive(proto::Control& message) {
  while (uplink_.Receive(message)) {
    if (!message.has_cargo_port()) return Bytes();
    ConnectCargo(message.cargo_port());
  }
  const std::optional<Packet> packet = cargo_ ? cargo_->Receive(message) : std::nullopt;
  return packet ? std::optional(packet->payload) : std::nullopt;
}

void SchedulerLink::ConnectCargo(const proto::CargoPort& where) {
  absl::StatusOr<Socket> socket =
      Socket::Connect(network_, uplink_.address(), where.port(), CargoSocketOptions(where.name()));
  if (!socket.ok()) {
    ReportFailure(socket.status());
    return;
  }
  cargo_ = *std::move(socket);
  cargo_begun_at_ = MonotonicNow();
  cargo_->Send("", proto::Control());  // A listener can only answer.
}

void SchedulerLink::ReportFailure(const absl::Status& status) {
  cargo_.reset();
  proto::Control message;
  *message.mutable_failure() = OutcomeOf(status);
  uplink_.Send(std::move(message));
}

absl::Status SchedulerLink::Check() {
  RETURN_IF_ERROR(uplink_.Check());
  if (!cargo_) return absl::OkStatus();
  // By then a scheduler that was lost has a successor, which has named its own port.
  const absl::Duration limit = uplink_.silence_timeout() + kTimeForTakeover + kTimeToReconnect;
  const absl::Duration closed =
      cargo_->counts().handshakes == 0 ? MonotonicNow() - cargo_begun_at_ : cargo_->TimeClosed();
  if (closed > limit)
    ReportFailure(Failure("cannot reach the scheduler's port for weights, ",
                          Endpoint(uplink_.address(), cargo_->port()), ", for ",
                          DurationText(limit),
                          "; if a firewall is in the way, open a port and name it in the "
                          "scheduler's LOCKSTEP_WEIGHTS_PORT"));
  return absl::OkStatus();
}

std::vector<Socket*> SchedulerLink::Sockets() {
  std::vector<Socket*> sockets = {&uplink_.socket()};
  if (cargo_) sockets.push_back(&*cargo_);
  return sockets;
}

proto::Control Registration(proto::Role role, const NodeOptions& options) {
  proto::Control message;
  proto::Register& registration = *message.mutable_registration();
  registration.set_role(role);
  if (options.rank) registration.set_rank(*options.rank);
  registration.set_host_name(options.host_label.empty() ? HostName() : options.host_label);
  registration.set_pid(getpid());
  registration.set_core_pool(CorePool());
  registration.set_cores(UsableCores());
  for (const MemoryLimit& found : MemoryLimit::OfThisProcess()) {
    proto::MemoryLimit& limit = *registration.add_memory_limits();
    limit.set_pool(absl::StrCat(MachineId(), " ", found.cgroup));
    limit.set_bytes(found.bytes);
    limit.set_is_cgroup(found.cgroup != 0);
  }
  *registration.mutable_job() = options.job;
  return message;
}

int ExitStatusAfter(const proto::Outcome& stop, const NodeOptions& options) {
  if (stop.exit_status() == 0) {
    LOG(INFO) << "the job has finished";
  } else if (options.launched) {  // The launcher's terminal has the reason from the scheduler.
    LOG(INFO) << "stopped by the scheduler: " << Printable(stop.reason());
  } else {
    LOG(ERROR) << Printable(stop.reason());
  }
  return stop.exit_status();
}

}  // namespace lockstep
