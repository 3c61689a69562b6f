#include "tests/simulation/worker_process.h"

#include "protocol/outcome.h"

namespace lockstep {

using proto::Control;
using proto::Exchange;

class WorkerProcess::SimulatedConnections : public Connections {
 public:
  explicit SimulatedConnections(WorkerProcess& process) : process_(process) {
    process.connections_ = this;
  }
  ~SimulatedConnections() override { process_.connections_ = nullptr; }

  void Tell(Control message, Bytes payload) override {
    if (!process_.outcome_) process_.host_.tell(std::move(message), payload);
  }
  absl::StatusOr<Control> NextInstruction() override {
    while (Check().ok()) process_.fiber_.Yield();
    if (process_.outcome_) return Check();
    Control instruction = std::move(process_.instructions_.front());
    process_.instructions_.pop_front();
    return instruction;
  }
  absl::Status Check() override {
    if (process_.outcome_) return absl::CancelledError(process_.outcome_->reason());
    return process_.instructions_.empty() ? absl::OkStatus() : absl::AbortedError("");
  }
  absl::Status Leave() override {
    Control message;
    message.set_leaving(true);
    Tell(message, {});
    while (!process_.outcome_) process_.fiber_.Yield();
    return process_.outcome_->exit_status() == 0 ? absl::OkStatus() : Check();
  }

  absl::Status Connect(const proto::Setup& setup, const Segment& own) override {
    process_.servers_.clear();
    for (int place = 0; place < setup.servers_size(); ++place)
      process_.servers_.push_back(process_.host_.connect(setup, place, own.bytes()));
    Control message;
    message.mutable_set_up()->set_generation(setup.generation());
    Tell(message, {});
    return absl::OkStatus();
  }
  int num_servers() const override { return static_cast<int>(process_.servers_.size()); }
  Bytes MemoryOf(int server) const override { return process_.servers_[server].memory; }
  void Send(int server, const Exchange& message, const Bytes& payload) override {
    process_.host_.observe(message);
    process_.host_.network.Send(process_.servers_[server].end, {message, payload});
  }
  std::optional<Bytes> Receive(int server, Exchange& message) override {
    std::deque<SimulatedNetwork::Message>& inbox = process_.servers_[server].inbox;
    if (inbox.empty()) return std::nullopt;
    message = std::get<Exchange>(std::move(inbox.front().header));
    Bytes payload = std::move(inbox.front().payload);
    inbox.pop_front();
    return payload;
  }
  absl::Status Wait() override {
    RETURN_IF_ERROR(Check());
    const auto is_silent = [](const Server& server) { return server.inbox.empty(); };
    if (std::ranges::all_of(process_.servers_, is_silent)) process_.fiber_.Yield();
    return absl::OkStatus();
  }

  absl::Time Now() const override { return process_.host_.network.now(); }
  int CreditRounds(int64_t /*round_bytes*/) const override { return process_.host_.credit_rounds; }

 private:
  WorkerProcess& process_;
};

WorkerProcess::WorkerProcess(Host host, std::function<absl::Status(WorkerProcess&)> program)
    : host_(std::move(host)),
      fiber_([this, program = std::move(program)] { result_ = program(*this); }) {}

WorkerProcess::~WorkerProcess() {
  outcome_ = OutcomeOf(kExitFailed, "the simulation is over");
  while (!fiber_.is_done()) fiber_.Resume();
}

std::unique_ptr<Connections> WorkerProcess::Connect() {
  return std::make_unique<SimulatedConnections>(*this);
}

void WorkerProcess::Compute() {
  if (outcome_) return;
  is_computing_ = true;
  host_.network.After(host_.network.Delay(absl::Milliseconds(100)), host_.process, [this] {
    is_computing_ = is_stuck;
    Wake();
  });
  fiber_.Yield();
}

void WorkerProcess::Wake() {
  if (is_computing_ || fiber_.is_done()) return;
  fiber_.Resume();
  if (fiber_.is_done()) host_.exit(result_);
}

void WorkerProcess::OnControl(const Control& message) {
  if (message.has_heartbeat() || !pieces_.Admits(message)) return;
  if (message.has_stop()) {
    outcome_ = message.stop();
    is_computing_ = false;
  } else {
    std::erase_if(instructions_, [&](const Control& old) { return Supersedes(message, old); });
    instructions_.push_back(message);
  }
  Wake();
}

void WorkerProcess::OnExchange(int place, SimulatedNetwork::Message message) {
  if (place >= std::ssize(servers_)) return;
  servers_[place].inbox.push_back(std::move(message));
  Wake();
}

proto::Heartbeat WorkerProcess::Beat() {
  Wake();
  return connections_ == nullptr ? proto::Heartbeat() : connections_->meter().Read();
}

}  // namespace lockstep
