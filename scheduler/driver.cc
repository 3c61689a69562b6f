#include "scheduler/driver.h"

#include <unistd.h>

#include <csignal>

#include "absl/time/clock.h"
#include "base/clock.h"
#include "base/console.h"
#include "base/host.h"
#include "job/job.h"
#include "job/run_folder.h"
#include "kvstore/starting_weights.h"
#include "net/address.h"
#include "net/socket.h"
#include "scheduler/core.h"
#include "scheduler/results.h"

namespace lockstep {
namespace {

class Driver {
 public:
  // Without a launcher to keep it, the scheduler writes its own `log_file`.
  Driver(const proto::Job& job, SchedulerCore& core, Socket socket,
         std::optional<AppendFile> log_file)
      : job_(job),
        core_(core),
        socket_(std::move(socket)),
        log_file_(std::move(log_file)),
        metrics_(job.out()) {}

  absl::StatusOr<int> Run(const Signals& signals) {
    RETURN_IF_ERROR(WriteStatus());  // The launcher finds the port there.
    absl::Time next_tick = MonotonicNow();
    while (!core_.CanExit(MonotonicNow())) {
      Socket::Wait({{&socket_}}, {{signals.fd()}}, next_tick - MonotonicNow());
      if (const std::optional<int> signal = signals.Next(); signal && *signal != SIGCHLD) {
        Stop(128 + *signal, "the scheduler got " + SignalName(*signal));
      }
      ReceiveWaitingMessages();
      if (MonotonicNow() < next_tick) continue;
      core_.OnTick(MonotonicNow(), effects_);
      CarryOut();
      // A heartbeat that cannot be delivered is how the scheduler learns that a node has left.
      next_tick = MonotonicNow() +
                  (core_.outcome() ? absl::Milliseconds(5) : HeartbeatInterval(NodeTimeout(job_)));
      if (!core_.outcome()) WriteStatus().IgnoreError();  // Training can do without it.
    }
    WriteStatus().IgnoreError();
    return core_.outcome()->exit_status();
  }

 private:
  void ReceiveWaitingMessages() {
    constexpr int kMessagesBetweenTicks = 4 * kMaxNodes;
    proto::Control message;
    for (int i = 0; i < kMessagesBetweenTicks; ++i) {
      const std::optional<Packet> packet = socket_.Receive(message);
      if (!packet) return;
      core_.OnMessage(packet->peer, message, packet->payload, MonotonicNow(), effects_);
      CarryOut();
    }
  }

  void Stop(int exit_status, const std::string& reason) {
    core_.Stop(exit_status, reason, MonotonicNow(), effects_);
  }

  // Carrying out effects can make more of them.
  void CarryOut() {
    do {
      const SchedulerEffects effects = std::exchange(effects_, {});
      for (const auto& line : effects.lines) Print(line);
      if (const absl::Status status = Save(effects); !status.ok())
        Stop(kExitFailed, std::string(status.message()));
      for (const auto& [peer, control, payload] : effects.messages) {
        if (socket_.Send(peer, control, payload) == SendResult::kPeerGone)
          core_.OnPeerGone(peer, MonotonicNow(), effects_);
      }
    } while (!effects_.lines.empty() || !effects_.messages.empty());
  }

  absl::Status Save(const SchedulerEffects& effects) {
    for (const auto& scalars : effects.scalars) RETURN_IF_ERROR(metrics_.WriteScalars(scalars));
    for (const Figures& epoch : effects.epochs) RETURN_IF_ERROR(metrics_.WriteEpoch(epoch));
    if (!effects.model) return absl::OkStatus();
    RETURN_IF_ERROR(WriteSafetensors(ModelPath(job_.out()), *effects.model));
    Stop(0, absl::StrCat(Count(core_.Status(MonotonicNow()).step(), "update"), " in ",
                         DurationText(MonotonicNow() - start_), "; the model is in ",
                         ModelPath(job_.out())));
    return absl::OkStatus();
  }

  void Print(const SchedulerEffects::Line& line) {
    const std::string text =
        absl::FormatTime("%H:%M:%S ", absl::Now(), absl::LocalTimeZone()) + Printable(line.text);
    console_.Print(line.severity == SchedulerEffects::Severity::kInfo ? Console::Stream::kOut
                                                                      : Console::Stream::kError,
                   text);
    if (log_file_) log_file_->Append(text + "\n").IgnoreError();
  }

  absl::Status WriteStatus() {
    proto::JobStatus status = core_.Status(MonotonicNow());
    status.set_port(socket_.port());
    proto::JobStatus::Node& self = *status.mutable_nodes(0);
    self.set_host(HostName());
    self.set_pid(getpid());
    self.set_peak_memory_bytes(PeakMemoryBytes());
    self.set_dropped_messages(self.dropped_messages() + socket_.counts().malformed);
    self.set_refused_connections(socket_.counts().refusals);
    console_.SetProgress(ProgressLine(status));
    return WriteJobStatus(job_.out(), status);
  }

  const proto::Job& job_;
  SchedulerCore& core_;
  Socket socket_;
  const std::optional<AppendFile> log_file_;
  MetricsWriter metrics_;
  Console console_;
  SchedulerEffects effects_;
  const absl::Time start_ = MonotonicNow();
};

}  // namespace

absl::StatusOr<int> RunScheduler(const NodeOptions& options) {
  const Signals signals;
  proto::Job job = options.job;
  RETURN_IF_ERROR(FitToWorkers(options.num_workers, job));
  SchedulerCore::Files files;
  if (!job.init_from().empty()) {
    ASSIGN_OR_RETURN(files.starting_weights, ReadWeightsFile(job.init_from()));
  }
  if (Exists(job.model()) && !IsFolder(job.model())) {
    ASSIGN_OR_RETURN(files.model_text, ReadFile(job.model(), kMaxModelFileBytes));
  }
  Network network(options.secret);
  std::string address;
  if (IsLoopback(options.scheduler_host)) {
    ASSIGN_OR_RETURN(const std::vector<std::string> addresses, Resolve(options.scheduler_host));
    address = addresses.front();
  }
  ASSIGN_OR_RETURN(Socket socket, Socket::Listen(network, address, options.scheduler_port, {}));
  std::optional<RunFolderClaim> claim;
  std::optional<AppendFile> log_file;
  if (!options.launched) {
    ASSIGN_OR_RETURN(claim, RunFolderClaim::Make(job.out()));
    job.set_out(claim->folder());
    ASSIGN_OR_RETURN(log_file, AppendFile::Open(LogsFolder(job.out()) + "/scheduler.log"));
  }
  SchedulerCore core(job, options.num_workers, options.num_servers, std::move(files),
                     MonotonicNow());
  return Driver(job, core, std::move(socket), std::move(log_file)).Run(signals);
}

}  // namespace lockstep
