#include "client/key_links.h"

#include <deque>

#include "job/checks.h"
#include "kvstore/tensor_socket.h"
#include "server/key_store.h"

namespace lockstep {
namespace {

class JobLinks : public KeyLinks {
 public:
  absl::Status Join(const std::string& type, InterruptCheck is_interrupted) {
    ASSIGN_OR_RETURN(membership_, Membership::Join(std::move(is_interrupted)));
    proto::Control message;
    proto::Ready& ready = *message.mutable_ready();
    ready.set_kind(proto::Ready::KEYS);
    ready.mutable_job()->add_given("kv_store");
    ready.mutable_job()->set_kv_store(
        (type.empty() ? membership_->welcome().job().kv_store() : type) == "dist_async"
            ? "dist_async"
            : "dist_sync");
    membership_->meter().SetActivity(proto::Heartbeat::IDLE);
    membership_->control().Send(message);
    ASSIGN_OR_RETURN(message, membership_->NextInstruction());
    job_ = message.setup().job();
    rank_ = membership_->welcome().rank();
    num_workers_ = message.setup().num_workers();
    ASSIGN_OR_RETURN(arena_, Segment::MakeUpTo(kKeyArenaBytes, SharesMemory(job_)));
    ASSIGN_OR_RETURN(links_, ServerLinks::Connect(membership_->worker(), message.setup(), arena_));
    *message.mutable_set_up() = links_->report();
    membership_->control().Send(message);
    SetWaiting(false);
    return absl::OkStatus();
  }

  int size() const override { return links_->size(); }
  Bytes memory(int server) const override { return links_->memory(server); }
  void Send(int server, const proto::Exchange& message, const Bytes& payload) override {
    links_->Send(server, message, payload);
  }
  std::optional<Bytes> Receive(int server, proto::Exchange& message) override {
    return links_->Receive(server, message);
  }
  absl::Status Wait() override { return links_->Wait(absl::Milliseconds(100)); }
  absl::Status Check() override { return membership_->control().Check(); }
  void SetWaiting(bool is_waiting) override {
    membership_->meter().SetActivity(is_waiting ? proto::Heartbeat::WAITING
                                                : proto::Heartbeat::COMPUTE);
  }
  void NoteProgress() override { membership_->meter().AddSamples(1); }
  absl::Status Leave() override { return membership_->Leave(); }

 private:
  std::unique_ptr<Membership> membership_;
  std::unique_ptr<ServerLinks> links_;
};

class LocalLinks : public KeyLinks {
 public:
  absl::Status Start() {
    ASSIGN_OR_RETURN(arena_, Segment::MakeUpTo(kKeyArenaBytes, /*shared=*/false));
    ASSIGN_OR_RETURN(values_, Segment::MakeUpTo(kKeyArenaBytes, /*shared=*/false));
    job_.set_kv_store("local");
    proto::Setup setup;
    setup.add_servers();
    setup.set_num_workers(1);
    store_.emplace(setup, values_.floats(), values_.bytes());
    return absl::OkStatus();
  }

  int size() const override { return 1; }
  Bytes memory(int /*server*/) const override { return values_.bytes(); }
  void Send(int /*server*/, const proto::Exchange& message, const Bytes& payload) override {
    ServerEffects effects;
    store_->OnExchange({0, arena_.bytes()}, message, payload, {}, effects);
    std::ranges::move(effects.to_workers, std::back_inserter(answers_));
    for (const auto& told : effects.to_scheduler)
      status_.Update(Failure(told.message.failure().reason()));
  }
  std::optional<Bytes> Receive(int /*server*/, proto::Exchange& message) override {
    if (answers_.empty()) return std::nullopt;
    message = std::move(answers_.front().message);
    Bytes payload = std::move(answers_.front().payload);
    answers_.pop_front();
    return payload;
  }
  absl::Status Wait() override {
    if (answers_.empty()) status_.Update(Failure("the local store has refused a request"));
    return status_;
  }
  absl::Status Check() override { return status_; }

 private:
  Segment values_;
  std::optional<KeyStore> store_;
  std::deque<ServerEffects::ToWorker> answers_;
  absl::Status status_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<KeyLinks>> KeyLinks::Open(const std::string& type,
                                                         InterruptCheck is_interrupted) {
  if (!type.empty()) RETURN_IF_ERROR(CheckStoreName(type));
  if (type == "local" || type == "device" || (type.empty() && !Membership::IsLaunched())) {
    auto links = std::make_unique<LocalLinks>();
    RETURN_IF_ERROR(links->Start());
    return links;
  }
  auto links = std::make_unique<JobLinks>();
  RETURN_IF_ERROR(links->Join(type, std::move(is_interrupted)));
  return links;
}

}  // namespace lockstep
