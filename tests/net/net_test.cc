#include <sys/mman.h>

#include <zmq.hpp>

#include "base/clock.h"
#include "net/address.h"
#include "net/secret.h"
#include "net/shared_memory.h"
#include "net/shortcut.h"
#include "net/socket.h"
#include "proto/control.pb.h"
#include "tests/support/status.h"

namespace lockstep {
namespace {

constexpr std::string_view kSecret = "the secret of this test";

// Takes messages until `done`, and returns their payloads.
std::vector<Bytes> ReceiveUntil(Socket& socket, const std::function<bool(size_t received)>& done) {
  std::vector<Bytes> payloads;
  for (const absl::Time deadline = MonotonicNow() + absl::Seconds(30); !done(payloads.size());) {
    if (MonotonicNow() > deadline) {
      ADD_FAILURE() << "waited 30 s";
      break;
    }
    Socket::Wait({{&socket}}, {}, absl::Milliseconds(20));
    for (proto::Control header; const auto packet = socket.Receive(header);)
      payloads.push_back(packet->payload);
  }
  return payloads;
}

class SocketTest : public ::testing::TestWithParam<bool> {
 protected:
  Socket Connect(Network& network) {
    return Must(Socket::Connect(network, "127.0.0.1", listener_.port(), {.encrypt = GetParam()}));
  }

  // A caller made with ZeroMQ itself.
  zmq::socket_t RawCaller(const Keys& keys, bool with_mechanism = true) {
    zmq::socket_t socket(context_, zmq::socket_type::dealer);
    socket.set(zmq::sockopt::linger, 0);
    if (with_mechanism && GetParam()) {
      socket.set(zmq::sockopt::curve_serverkey, Keys::FromSecret(kSecret).listener_public);
      socket.set(zmq::sockopt::curve_publickey, keys.caller_public);
      socket.set(zmq::sockopt::curve_secretkey, keys.caller_secret);
    } else if (with_mechanism) {
      socket.set(zmq::sockopt::plain_username, "lockstep");
      socket.set(zmq::sockopt::plain_password, keys.password);
    }
    socket.connect(absl::StrCat("tcp://127.0.0.1:", listener_.port()));
    return socket;
  }

  Network network_{kSecret};
  Socket listener_ = Must(
      Socket::Listen(network_, "127.0.0.1", 0, {.encrypt = GetParam(), .max_frame_bytes = 4096}));
  zmq::context_t context_;
};

TEST(Socket, ASenderOfCargoThatNeverReadsStillGetsItsReceipts) {
  Network network(kSecret);
  const SocketOptions options = {.queue_messages = 50, .acknowledges_each = true};
  Socket listener = Must(Socket::Listen(network, "127.0.0.1", 0, options));
  Socket caller = Must(Socket::Connect(network, "127.0.0.1", listener.port(), options));
  for (int i = 0; i < 4 * options.queue_messages; ++i) {
    ASSERT_EQ(caller.Send("", proto::Control()), SendResult::kQueued) << i;
    ReceiveUntil(listener, [](size_t count) { return count == 1; });
  }
}

TEST_P(SocketTest, PayloadsArriveWholeAndAligned) {
  Socket caller = Connect(network_);
  proto::Control header;
  for (size_t i = 0; i < 8; ++i) {
    header.mutable_stop()->set_reason(std::string(i, 'x'));
    ASSERT_EQ(caller.Send("", header, Bytes::Own(std::vector<float>(100, i))), SendResult::kQueued);
  }
  float expected = 0;
  for (const Bytes& payload : ReceiveUntil(listener_, [](size_t count) { return count == 8; })) {
    EXPECT_EQ(reinterpret_cast<uintptr_t>(payload.data()) % alignof(float), 0);
    EXPECT_THAT(payload.floats(),
                ::testing::AllOf(::testing::SizeIs(100), ::testing::Each(expected++)));
  }
}

// With CURVE the stranger even knows the listener's public key.
TEST_P(SocketTest, AStrangerIsRefused) {
  for (const bool with_mechanism : {true, false}) {
    const int64_t before = listener_.counts().refusals;
    zmq::socket_t stranger = RawCaller(Keys::FromSecret("another secret"), with_mechanism);
    stranger.send(zmq::message_t(), zmq::send_flags::dontwait);

    EXPECT_THAT(
        ReceiveUntil(listener_, [&](size_t) { return listener_.counts().refusals > before; }),
        ::testing::IsEmpty());
  }
  EXPECT_EQ(listener_.counts().handshakes, 0);
}

TEST_P(SocketTest, MalformedAndOversizedMessagesAreDroppedAndCounted) {
  zmq::socket_t caller = RawCaller(Keys::FromSecret(kSecret));
  caller.send(zmq::str_buffer("\xFF\xFF\xFF"), zmq::send_flags::none);
  for (int frame = 0; frame < 5; ++frame)
    caller.send(zmq::message_t(), frame < 4 ? zmq::send_flags::sndmore : zmq::send_flags::none);
  EXPECT_THAT(ReceiveUntil(listener_, [&](size_t) { return listener_.counts().malformed == 2; }),
              ::testing::IsEmpty());
  caller.send(zmq::message_t(std::string(5000, 0)), zmq::send_flags::none);
  EXPECT_THAT(ReceiveUntil(listener_, [&](size_t) { return listener_.counts().disconnects == 1; }),
              ::testing::IsEmpty());
  Socket healthy = Connect(network_);
  healthy.Send("", proto::Control());
  ReceiveUntil(listener_, [](size_t count) { return count == 1; });
}

INSTANTIATE_TEST_SUITE_P(Encrypted, SocketTest, ::testing::Bool());

TEST(SharedMemory, EachSideSeesTheOthersSegmentButOnlyWithTheTicket) {
  const Segment weights = Must(Segment::Make(4096, true));
  const Segment gradients = Must(Segment::Make(8192, true));
  MemoryCounter counter = Must(MemoryCounter::Open());
  const MemoryOffer stranger = Must(MemoryOffer::Make(counter.name(), gradients));
  const MemoryOffer offer = Must(MemoryOffer::Make(counter.name(), gradients));
  EXPECT_FALSE(counter.Trade("", weights).ok());
  const Bytes seen_by_server = Must(counter.Trade(offer.ticket(), weights));
  const Bytes seen_by_worker = Must(offer.Collect());
  weights.floats()[3] = 1;
  gradients.floats()[2000] = 2;
  EXPECT_EQ(seen_by_worker.floats()[3], 1);
  EXPECT_EQ(seen_by_server.floats()[2000], 2);
  EXPECT_NE(mprotect(const_cast<char*>(seen_by_worker.data()), 4096, PROT_READ | PROT_WRITE), 0);
  EXPECT_FALSE(stranger.Collect().ok());
  EXPECT_FALSE(MemoryOffer::Make("lockstep-test-on-another-host", gradients).ok());
}

TEST(Shortcut, AHeaderIsRefusedOrArrivesEvenAfterItsSenderHasGone) {
  const LocalListener listener = Must(LocalListener::Open());
  Shortcut near(ConnectLocally(listener.name()));
  Shortcut far(listener.Accept());
  proto::ProgramNote header;
  EXPECT_FALSE(far.Receive(header));
  EXPECT_FALSE(near.Send(header));  // An empty message would read as the end.
  header.set_text(std::string(3000, 'x'));
  EXPECT_FALSE(near.Send(header));

  int sent = 0;
  for (header.set_text("0"); near.Send(header); header.set_text(std::to_string(++sent)))
    ASSERT_LT(sent, 1'000'000);
  ASSERT_TRUE(far.Send(header));  // It is never read.
  near = Shortcut();
  int received = 0;
  for (int i = 0; i < sent + 2; ++i) {
    if (far.Receive(header)) {
      EXPECT_EQ(header.text(), std::to_string(received++));
    }
  }
  EXPECT_EQ(received, sent);
  EXPECT_FALSE(far.is_open());
  EXPECT_FALSE(far.Send(header));
}

TEST(Address, AServerListensWhereItWasToldOrBesideALocalScheduler) {
  const auto place = [](const char* node_host, const char* interface, const char* scheduler) {
    const Placement placement = Must(ChoosePlacement(node_host, interface, scheduler, "127.0.0.1"));
    return placement.listen + "|" + placement.advertise;
  };
  EXPECT_EQ(place("", "", "localhost"), "127.0.0.1|127.0.0.1");
  EXPECT_EQ(place("", "", "a-name-that-is-loopback-here"), "|");
  EXPECT_EQ(place("", "lo", "head"), "127.0.0.1|127.0.0.1");
  EXPECT_EQ(place("gateway", "lo", "head"), "|gateway");
  EXPECT_EQ(Endpoint("::1", 5), "[::1]:5");
}

}  // namespace
}  // namespace lockstep
