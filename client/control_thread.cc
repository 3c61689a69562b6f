#include "client/control_thread.h"

#include <unistd.h>

#include <csignal>
#include <cstdlib>

#include "job/job.h"

namespace lockstep {
namespace {

using proto::Control;

constexpr size_t kMaxQueued = 32;
constexpr size_t kMaxInstructions = 4096;

bool BeginsTraining(const Control& message) {
  const proto::Ready::Kind kind = message.ready().kind();
  return message.has_ready() && (kind == proto::Ready::NATIVE || kind == proto::Ready::PROGRAM);
}

}  // namespace

ControlThread::ControlThread(SchedulerLink link, const NodeOptions& options, Meter& meter,
                             bool owns_process)
    : link_(std::move(link)),
      scheduler_address_(link_.uplink().address()),
      options_(options),
      meter_(meter),
      owns_process_(owns_process),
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

void ControlThread::Send(Control message, Bytes payload) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return outcome_ || outbox_.size() < kMaxQueued; });
  if (outcome_) return;
  outbox_.emplace_back(std::move(message), std::move(payload));
  has_mail_.Raise();
}

absl::StatusOr<std::optional<Control>> ControlThread::Next(absl::Duration timeout) {
  std::unique_lock lock(mutex_);
  if (!changed_.wait_for(lock, absl::ToChronoNanoseconds(timeout), [&] { return !is_quiet_; }))
    return std::nullopt;
  if (outcome_) return absl::CancelledError(outcome_->reason());
  Control message = std::move(inbox_.front());
  inbox_.pop_front();
  is_quiet_ = inbox_.empty();
  if (is_quiet_) has_news_.Clear();
  return message;
}

absl::Status ControlThread::Check() const {
  if (is_quiet_) return absl::OkStatus();
  const std::scoped_lock lock(mutex_);
  return outcome_ ? absl::CancelledError(outcome_->reason())
                  : absl::AbortedError("the scheduler has new instructions");
}

std::optional<proto::Outcome> ControlThread::AwaitEnd(absl::Duration timeout) {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, absl::ToChronoNanoseconds(timeout), [&] { return outcome_.has_value(); });
  return outcome_;
}

void ControlThread::Run() {
  constexpr auto kTimeToUnwind = std::chrono::seconds(2);
  link_.Send(Registration(proto::WORKER, options_));
  const std::optional<proto::Outcome> outcome = Serve();
  sigterm_delay_.reset();
  if (!owns_process_ && SigtermDelay::HasArrived()) kill(getpid(), SIGTERM);
  if (!outcome) return;
  std::unique_lock lock(mutex_);
  outcome_ = outcome;
  is_quiet_ = false;
  has_news_.Raise();
  changed_.notify_all();
  if (owns_process_ && !changed_.wait_for(lock, kTimeToUnwind, [&] { return closing_; }))
    std::_Exit(outcome->exit_status());
}

void ControlThread::SendHeartbeat() {
  Control message;
  *message.mutable_heartbeat() = meter_.ReadWithUsage();
  if (SigtermDelay::HasArrived()) message.mutable_heartbeat()->set_got_sigterm(true);
  link_.Send(std::move(message));
}

bool ControlThread::Deliver(const Control& instruction) {
  if (instruction.has_welcome()) {
    link_.uplink().set_silence_timeout(NodeTimeout(instruction.welcome().job()));
    if (instruction.welcome().job().trace()) meter_.StartTracing();
  }
  const std::scoped_lock lock(mutex_);
  std::erase_if(inbox_, [&](const Control& earlier) { return Supersedes(instruction, earlier); });
  if (inbox_.size() == kMaxInstructions) return false;
  inbox_.push_back(instruction);
  is_quiet_ = false;
  has_news_.Raise();
  changed_.notify_all();
  return true;
}

std::optional<proto::Outcome> ControlThread::Serve() {
  while (true) {
    for (Control message; const std::optional<Bytes> payload = link_.Receive(message);) {
      if (message.has_piece()) message.mutable_piece()->set_data(payload->view());
      if (message.has_stop()) {
        SendHeartbeat();  // For the final status.
        if (owns_process_) ExitStatusAfter(message.stop(), options_);
        return message.stop();
      }
      if (!message.has_heartbeat() && pieces_.Admits(message) && !Deliver(message))
        return OutcomeOf(Failure("this worker has left ", kMaxInstructions,
                                 " of the scheduler's instructions unread"));
    }
    if (const absl::Status status = link_.Check(); !status.ok()) {
      if (owns_process_) ReportAndExitStatus(status);
      return OutcomeOf(status);
    }
    has_mail_.Clear();
    std::unique_lock lock(mutex_);
    if (link_.uplink().TakeHeartbeatTurn() || closing_) SendHeartbeat();
    for (; !outbox_.empty() && link_.Send(outbox_.front().first, outbox_.front().second);
         changed_.notify_all()) {
      if (!sigterm_delay_ && BeginsTraining(outbox_.front().first)) sigterm_delay_.emplace();
      outbox_.pop_front();
    }
    if (closing_) return std::nullopt;
    lock.unlock();
    Socket::Wait(link_.Sockets(), {{has_mail_.fd()}}, link_.uplink().UntilHeartbeat());
  }
}

}  // namespace lockstep
