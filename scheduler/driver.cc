#include "scheduler/driver.h"

#include <unistd.h>

#include <csignal>

#include "absl/time/clock.h"
#include "base/clock.h"
#include "job/job.h"

namespace lockstep {

Driver::Driver(DurableCore& core, Socket socket, std::unique_ptr<Carrier> carrier,
               std::optional<AppendFile> log_file)
    : core_(core),
      job_(core.core().job()),
      socket_(std::move(socket)),
      carrier_(std::move(carrier)),
      recorder_(job_, {core.origin().started_at, core.core().takeovers()}, std::move(log_file)),
      next_tick_(MonotonicNow()) {
  for (const std::string& peer : core.Peers()) awaited_.insert(peer);
  CarryOut();
}

int Driver::Run(const Signals& signals) {
  while (!core_.CanExit(MonotonicNow())) Step(signals);
  recorder_.Close(Status());
  // Heartbeats go on meanwhile, or the launcher would take a slow disk for a frozen scheduler.
  const int exit_status = outcome()->exit_status();
  const absl::Time deadline = MonotonicNow() + TimeForLastWrites(exit_status);
  while (!recorder_.is_idle() && MonotonicNow() < deadline) Step(signals);
  if (!recorder_.is_idle() && exit_status == 0)
    Print({SchedulerEffects::Severity::kWarning,
           "warning: the disk of " + job_.out() + " has not taken the last status and log lines",
           absl::Now()});
  return exit_status;
}

void Driver::Step(const Signals& signals) {
  Socket::Wait({{&socket_}}, {{signals.fd(), recorder_.fd(), carrier_->fd()}},
               next_tick_ - MonotonicNow());
  if (const std::optional<int> signal = signals.Next(); signal && *signal != SIGCHLD)
    On(OutcomeOf(128 + *signal, "the scheduler got " + SignalName(*signal)));
  Recorder::News news = recorder_.TakeNews();
  for (std::string& warning : news.warnings) On(DurableCore::Warning{std::move(warning)});
  for (DiskResult& result : news.results) On(std::move(result));
  for (DurableCore::Cargo& cargo : carrier_->TakeArrivals()) On(std::move(cargo));
  ReceiveWaitingFrames();
  if (outcome() && !std::exchange(is_ending_, true)) next_tick_ = MonotonicNow();
  if (MonotonicNow() >= next_tick_) Tick();
}

void Driver::Tick() {
  if (core_.has_unwritten() && console_.is_idle() && recorder_.has_written_all())
    On(DurableCore::Written());
  // A heartbeat that cannot be delivered is how the scheduler learns that a node has left.
  On(DurableCore::Tick());
  next_tick_ =
      MonotonicNow() + (outcome() ? absl::Milliseconds(5) : HeartbeatInterval(NodeTimeout(job_)));
  if (!outcome()) recorder_.WriteStatus(Status());
}

void Driver::ReceiveWaitingFrames() {
  constexpr int kFramesBetweenTicks = 4 * kMaxNodes;
  for (int i = 0; i < kFramesBetweenTicks; ++i) {
    std::optional<Frame> frame = socket_.ReceiveFrame();
    if (!frame) return;
    On(*std::move(frame));
  }
}

void Driver::On(DurableCore::Event event) {
  if (const auto* frame = std::get_if<Frame>(&event)) awaited_.erase(frame->peer);
  core_.On(std::move(event), MonotonicNow(), absl::Now());
  CarryOut();
}

// Carrying out effects can make more of them.
void Driver::CarryOut() {
  for (bool has_more = true; has_more;) {
    DurableCore::Effects effects = core_.TakeEffects();
    for (const auto& line : effects.lines) Print(line);
    recorder_.Record(effects);
    std::set<std::string> gone;
    for (const Frame& frame : effects.frames) {
      if (IsGoneFor(frame)) gone.insert(frame.peer);
    }
    for (DurableCore::Cargo& cargo : effects.cargo) carrier_->Send(std::move(cargo));
    for (const std::string& peer : effects.dismissed) {
      away_since_.erase(peer);
      carrier_->Forget(peer);
    }
    for (const std::string& peer : gone)
      core_.On(DurableCore::PeerGone{peer}, MonotonicNow(), absl::Now());
    has_more = !gone.empty();
  }
}

bool Driver::IsGoneFor(const Frame& frame) {
  if (socket_.SendFrame(frame) || awaited_.contains(frame.peer)) {
    away_since_.erase(frame.peer);
    return false;
  }
  const absl::Time since = away_since_.try_emplace(frame.peer, MonotonicNow()).first->second;
  return outcome() || MonotonicNow() > since + kTimeToReconnect;
}

void Driver::Print(const SchedulerEffects::Line& line) {
  const std::string text =
      absl::FormatTime("%H:%M:%S ", line.time, absl::LocalTimeZone()) + Printable(line.text);
  console_.Print(line.severity == SchedulerEffects::Severity::kInfo ? Console::Stream::kOut
                                                                    : Console::Stream::kError,
                 text);
  recorder_.Log(text);
}

proto::JobStatus Driver::Status() {
  proto::JobStatus status = core_.Status(MonotonicNow());
  status.set_port(socket_.port());
  proto::JobStatus::Node& self = *status.mutable_nodes(0);
  self.set_host(HostName());
  self.set_pid(getpid());
  self.set_peak_memory_bytes(PeakMemoryBytes());
  self.set_cpu_seconds(CpuSeconds());
  self.set_dropped_messages(self.dropped_messages() + socket_.counts().malformed);
  self.set_refused_connections(socket_.counts().refusals);
  console_.SetProgress(ProgressLine(status));
  return status;
}

}  // namespace lockstep
