#include "server/worker_port.h"

#include "base/clock.h"
#include "kvstore/plan.h"
#include "kvstore/tensor_socket.h"
#include "server/core.h"
#include "tests/support/fixtures.h"
#include "tests/support/status.h"

namespace lockstep {
namespace {

using proto::Exchange;

class WorkerPortTest : public ::testing::Test {
 protected:
  WorkerPortTest() {
    *setup_.mutable_job() = JobOf("--slices=1");
    setup_.add_servers();
    core_.emplace(
        setup_, Must(Store::Make(setup_, Must(Layout::Make(PlainTensors(16))), weights_.floats())),
        weights_.bytes());
    port_.emplace(
        Must(Socket::Listen(network_, "127.0.0.1", 0, TensorSocketOptions(setup_.job()))));
    port_->Serve(0, weights_, &*core_);
    port_->Fence({{6}});
    proto::Control plan;
    (*plan.mutable_plan() = TrainingPlan(setup_.job(), 1, {1}, 0)).set_generation(2);
    core_->OnControl(plan, {}, {}, effects_);
  }

  Socket Connect() {
    return Must(Socket::Connect(network_, "127.0.0.1", port_->socket().port(),
                                TensorSocketOptions(setup_.job())));
  }

  // Returns how many messages the server has dropped after this one.
  int64_t Deliver(Socket& from, const Exchange& message, const Bytes& payload = {}) {
    from.Send("", message, payload);
    for (const absl::Time deadline = MonotonicNow() + absl::Seconds(30);
         !port_->ReceiveOne(effects_) && MonotonicNow() < deadline;) {
      Socket::Wait({{&port_->socket()}}, {}, absl::Milliseconds(100));
    }
    proto::Heartbeat progress = core_->Progress(effects_);
    port_->AddCounts(progress);
    return progress.dropped_messages();
  }

  Network network_{"the secret of this test"};
  proto::Setup setup_;
  Segment weights_ = Must(Segment::Make(1024, true));
  std::optional<ServerCore> core_;
  std::optional<WorkerPort> port_;
  ServerEffects effects_;
};

TEST_F(WorkerPortTest, DropsAndCountsWhatIsOutOfRangeOrFromNoWorker) {
  Socket early = Connect();
  Exchange push;
  push.set_generation(2);
  push.mutable_push();
  const Bytes values = Bytes::Own(std::vector<float>(32));
  EXPECT_EQ(Deliver(early, push, values), 1);  // Before its hello.
  Exchange hello;
  hello.mutable_hello()->set_incarnation(6);
  Socket fenced = Connect();
  EXPECT_EQ(Deliver(fenced, hello), 2);
  Socket worker = Connect();
  hello.mutable_hello()->set_incarnation(7);
  EXPECT_EQ(Deliver(worker, hello), 2);
  Socket replay = Connect();
  EXPECT_EQ(Deliver(replay, hello), 3);
  Socket stranger = Connect();
  EXPECT_EQ(Deliver(stranger, push, values), 4);

  EXPECT_EQ(Deliver(worker, push, values.Part(4)), 5);
  Exchange bad = push;
  bad.mutable_push()->set_shared_offset(uint64_t{1} << 63);
  EXPECT_EQ(Deliver(worker, bad), 6);
  bad = push;
  bad.mutable_push()->set_chunk(1);
  EXPECT_EQ(Deliver(worker, bad, values), 7);
  bad = push;
  bad.set_generation(1);
  EXPECT_EQ(Deliver(worker, bad, values), 7);  // Outdated, which is no fault.
  EXPECT_EQ(core_->Progress(effects_).step(), 0);
  EXPECT_EQ(Deliver(worker, push, values), 7);
  EXPECT_EQ(core_->Progress(effects_).step(), 1);

  // The plan has one step. Nothing can run past it.
  push.mutable_push()->set_step(1);
  EXPECT_EQ(Deliver(worker, push, values), 8);
  EXPECT_THAT(core_->Progress(effects_).waiting_for(), ::testing::IsEmpty());
}

}  // namespace
}  // namespace lockstep
