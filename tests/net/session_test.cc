#include "net/session.h"

#include <numeric>
#include <random>

#include "tests/support/status.h"

namespace lockstep {
namespace {

TEST(Session, EveryMessageArrivesOnceAndInOrderWithinTheBound) {
  constexpr int kMessages = 300;
  for (int seed = 0; seed < 50; ++seed) {
    std::mt19937 random(seed);
    std::vector<Session<int>> ends(2, Session<int>(16));
    std::vector<std::tuple<int, Stamp, int>> in_flight;
    const auto wire_to = [&](int to) {
      return [&in_flight, to](Stamp stamp, const int& body) {
        in_flight.emplace_back(to, stamp, body);
      };
    };
    std::array<int, 2> sent = {};
    std::array<std::vector<int>, 2> received;
    for (int turn = 0; turn < 100'000 && (!in_flight.empty() || sent[0] + sent[1] < 2 * kMessages);
         ++turn) {
      if (const int from = static_cast<int>(random() % 6); from < 2 && sent[from] < kMessages) {
        sent[from] += ends[from].Send(sent[from], wire_to(1 - from)) ? 1 : 0;
        ASSERT_LE(sent[from] - std::ssize(received[1 - from]), 16);
      } else if (random() % 200 == 0) {
        in_flight.clear();
        ends[0].Reconnected(wire_to(1));
      } else if (!in_flight.empty()) {
        const auto message = in_flight.begin() + static_cast<int64_t>(random() % in_flight.size());
        const auto [to, stamp, body] = *message;
        if (random() % 10 != 0) in_flight.erase(message);
        for (const int due : ends[to].Take(stamp, body, wire_to(1 - to)))
          received[to].push_back(due);
      }
    }
    std::vector<int> all(kMessages);
    std::iota(all.begin(), all.end(), 0);
    ASSERT_THAT(received, ::testing::Each(all)) << "seed " << seed;
  }
}

}  // namespace
}  // namespace lockstep
