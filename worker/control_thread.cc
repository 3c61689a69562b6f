#include "worker/control_thread.h"

#include <cstdlib>

#include "job/job.h"
#include "net/scheduler_link.h"

namespace lockstep {
namespace {

constexpr size_t kMaxInstructions = 16;  // The scheduler sends one, and waits for its result.

}  // namespace

ControlThread::ControlThread(Uplink link, const NodeOptions& options, Meter& meter)
    : link_(std::move(link)),
      options_(options),
      meter_(meter),
      thread_(&ControlThread::Run, this) {}

ControlThread::~ControlThread() {
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
  }
  changed_.notify_all();
  has_mail_.Raise();
  thread_.join();
}

void ControlThread::Send(proto::Control message) {
  const std::scoped_lock lock(mutex_);
  outbox_.push_back(std::move(message));
  has_mail_.Raise();
}

absl::StatusOr<proto::Control> ControlThread::Next() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return exit_status_ || !inbox_.empty(); });
  RETURN_IF_ERROR(Check());
  proto::Control message = std::move(inbox_.front());
  inbox_.pop_front();
  return message;
}

std::optional<int> ControlThread::AwaitEnd(absl::Duration timeout) {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, absl::ToChronoNanoseconds(timeout),
                    [&] { return exit_status_.has_value(); });
  return exit_status_;
}

void ControlThread::Run() {
  constexpr auto kTimeToUnwind = std::chrono::seconds(2);
  link_.Send(Registration(proto::WORKER, options_));
  const std::optional<int> exit_status = Serve();
  if (!exit_status) return;
  std::unique_lock lock(mutex_);
  exit_status_ = exit_status;
  has_ended_ = true;
  ended_.Raise();
  changed_.notify_all();
  if (!changed_.wait_for(lock, kTimeToUnwind, [&] { return closing_; })) std::_Exit(*exit_status);
}

void ControlThread::SendHeartbeat() {
  proto::Control message;
  *message.mutable_heartbeat() = meter_.Read();
  link_.Send(std::move(message));
}

std::optional<int> ControlThread::Serve() {
  while (true) {
    proto::Control message;
    while (link_.Receive(message)) {
      if (message.has_stop()) {
        SendHeartbeat();  // For the final status.
        return ExitStatusAfter(message.stop(), options_);
      }
      if (message.has_welcome()) link_.set_silence_timeout(NodeTimeout(message.welcome().job()));
      const std::scoped_lock lock(mutex_);
      if (message.has_heartbeat() || inbox_.size() == kMaxInstructions) continue;
      inbox_.push_back(message);
      changed_.notify_all();
    }
    if (const absl::Status status = link_.Check(); !status.ok()) return ReportAndExitStatus(status);
    has_mail_.Clear();
    std::unique_lock lock(mutex_);
    if (closing_) return std::nullopt;
    if (link_.TakeHeartbeatTurn()) SendHeartbeat();
    while (!outbox_.empty() && link_.Send(outbox_.front())) outbox_.pop_front();
    lock.unlock();
    Socket::Wait({{&link_.socket()}}, {{has_mail_.fd()}}, link_.UntilHeartbeat());
  }
}

}  // namespace lockstep
