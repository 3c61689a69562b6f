// The late device must really catch what it is there to catch.

#include "tests/late_device/late_device.h"

#include "tests/support/status.h"

namespace lockstep {
namespace {

// Uploads 1, doubles it, and downloads it, leaving out one of the three waits.
float Doubled(uint32_t seed, int left_out) {
  LateDevice device(seed, 1024);
  const DevicePtr value = Must(device.Allocate(1)).ptr;
  std::array<float, 1> in = {1};
  std::array<float, 1> out = {0};
  device.Upload(in, value);
  if (left_out != 0) device.Await(Stream::kCompute, device.Record(Stream::kCopy));
  device.kernels().Scale(1, 2, value, value);
  if (left_out != 1) device.Await(Stream::kCopy, device.Record(Stream::kCompute));
  device.Download(value, out);
  if (left_out != 2) device.Synchronize(device.Record(Stream::kCopy)).IgnoreError();
  return out[0];
}

TEST(LateDevice, EachMissingWaitGivesAWrongNumber) {
  std::array<int, 4> wrong{};
  for (uint32_t seed = 0; seed < 200; ++seed) {
    for (int left_out = 0; left_out < 4; ++left_out)
      wrong[left_out] += Doubled(seed, left_out) == 2 ? 0 : 1;
  }
  EXPECT_THAT(wrong,
              ::testing::ElementsAre(::testing::Gt(0), ::testing::Gt(0), ::testing::Gt(0), 0));
}

TEST(LateDeviceDeathTest, TheHostCannotTouchItsMemory) {
  LateDevice device(0, 1024);
  const DevicePtr value = Must(device.Allocate(1)).ptr;
  EXPECT_DEATH(*value.as<volatile float>() = 1, "");
}

}  // namespace
}  // namespace lockstep
