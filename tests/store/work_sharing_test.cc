#include "store/work_sharing.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <vector>

#include "tests/support/status.h"

namespace lockstep {
namespace {

TEST(WorkSharing, CoversARangeOnceAndReportsAnyFalse) {
  for (const int helpers : {0, 1, 3}) {
    WorkSharing sharing(helpers);
    for (const int64_t size : {0, 16, 65'536, 262'160, 1'000'000}) {
      const Range range = {32, 32 + size};
      for (const int64_t bad : {int64_t{-1}, range.begin, range.end - 1}) {
        std::vector<int> visits(range.end);
        const bool all_true = WorkSharing::Share(range, [&](Range stretch) {
          EXPECT_EQ(stretch.begin % 16, 0);
          for (int64_t i = stretch.begin; i < stretch.end; ++i) ++visits[i];
          return bad < stretch.begin || bad >= stretch.end;
        });
        EXPECT_EQ(all_true, bad < 0 || size == 0);
        EXPECT_EQ(std::count(visits.begin() + range.begin, visits.end(), 1), size);
      }
    }
  }
}

TEST(WorkSharing, HelpersWorkAndTreatDenormalsAsZero) {
  WorkSharing sharing(1);
  const std::thread::id leader = std::this_thread::get_id();
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(30);
  std::atomic<bool> was_helped = false;
  EXPECT_TRUE(WorkSharing::Share({0, 1 << 20}, [&](Range /*stretch*/) {
    if (std::this_thread::get_id() == leader) {
      while (!was_helped && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
      return true;
    }
    was_helped = true;
    const volatile float smallest = std::numeric_limits<float>::min();
    return smallest / 2 == 0;
  }));
  EXPECT_TRUE(was_helped);
}

}  // namespace
}  // namespace lockstep
