// Lockstep's own CPU kernels against the reference, on every instruction set that this machine has.

#include "kernels/cpu/cpu.h"

#include <hwy/targets.h>

#include <algorithm>
#include <cmath>

#include "base/random.h"
#include "kernels/cpu/direct_conv.h"
#include "kernels/cpu/winograd.h"
#include "kernels/reference/reference.h"
#include "tests/support/status.h"

namespace lockstep {
namespace {

using Array = std::vector<float>;

Array Normals(int64_t count, uint64_t seed) {
  Array values(count);
  for (int64_t i = 0; i < count; ++i) values[i] = Random(seed).Normal(i);
  return values;
}

DevicePtr At(Array& values) { return DevicePtr(values.data()); }

// As a share of the largest expected value. A NaN gives infinity.
float Error(const Array& expected, const Array& found) {
  float largest = 1e-30F;
  float error = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    largest = std::max(largest, std::abs(expected[i]));
    error = std::isnan(found[i]) ? INFINITY : std::max(error, std::abs(found[i] - expected[i]));
  }
  return error / largest;
}

// The output and the three gradients. Whatever is not written stays NaN.
std::array<Array, 4> AllPasses(const ConvSpec& spec, Kernels& kernels) {
  Array x = Normals(spec.input_values(), 1);
  Array weights = Normals(spec.weight_values(), 2);
  Array bias = Normals(spec.out_channels, 3);
  Array dy = Normals(spec.output_values(), 4);
  std::array results = {Array(dy.size(), NAN), Array(x.size(), NAN), Array(weights.size(), NAN),
                        Array(bias.size(), NAN)};
  kernels.Conv(spec, At(x), At(weights), At(bias), At(results[0]));
  kernels.ConvBackwardData(spec, At(dy), At(weights), At(results[1]));
  kernels.ConvBackwardWeights(spec, At(x), At(dy), At(results[2]), At(results[3]));
  return results;
}

template <typename Check>
void OnEveryTarget(const Check& check) {
  for (const int64_t target : {int64_t{HWY_SSE2}, int64_t{HWY_AVX2}, int64_t{HWY_AVX3}}) {
    if ((hwy::SupportedTargets() & target) == 0) continue;
    hwy::SetSupportedTargetsForTest(target);
    for (const int threads : {1, 3}) {
      SCOPED_TRACE(::testing::Message()
                   << hwy::TargetName(target) << ", " << threads << " threads");
      const std::unique_ptr<Device> device = MakeCpuDevice(threads);
      check(device->kernels());
    }
    hwy::SetSupportedTargetsForTest(0);
  }
}

void CheckConv(const ConvSpec& spec) {
  ReferenceKernels reference;
  const std::array<Array, 4> expected = AllPasses(spec, reference);
  OnEveryTarget([&](Kernels& kernels) {
    const std::array<Array, 4> found = AllPasses(spec, kernels);
    for (size_t i = 0; i < found.size(); ++i)
      EXPECT_LT(Error(expected[i], found[i]), 2e-5) << "result " << i;
    EXPECT_EQ(AllPasses(spec, kernels), found);
  });
}

class Winograd : public ::testing::TestWithParam<ConvSpec> {};

TEST_P(Winograd, MatchesTheReference) {
  ASSERT_TRUE(SuitsWinograd(GetParam()));
  ASSERT_TRUE(SuitsWinograd(Correlation::BackwardData(GetParam()).spec));
  CheckConv(GetParam());
}

// One block and several, of each kernel; ragged tiles and panels; and depths that meet only
// padding.
INSTANTIATE_TEST_SUITE_P(
    Shapes, Winograd,
    ::testing::Values(ConvSpec{4, 67, 75, 1, {{1, 8, 11}, {1, 3, 3}, kOnes, {0, 1, 1}}},
                      ConvSpec{3, 21, 38, 1, {{1, 22, 31}, {1, 3, 3}, kOnes, {0, 0, 1}}},
                      ConvSpec{2, 33, 30, 1, {{1, 24, 20}, {1, 3, 3}, kOnes, {0, 3, 2}}},
                      ConvSpec{2, 47, 61, 1, {{1, 8, 10}, {1, 5, 5}, kOnes, {0, 2, 2}}},
                      ConvSpec{1, 29, 35, 1, {{3, 9, 14}, {5, 5, 5}, kOnes, {2, 2, 1}}},
                      ConvSpec{4, 45, 53, 1, {{1, 8, 12}, {3, 3, 3}, kOnes, {1, 1, 1}}},
                      ConvSpec{3, 31, 28, 1, {{2, 12, 12}, {2, 3, 3}, kOnes, {2, 1, 1}}}));

TEST(OwnConv, SeededShapesWithFewChannelsMatchTheReference) {
  int own = 0;
  for (uint64_t seed = 0; seed < 40; ++seed) {
    int64_t drawn = 0;
    const auto from = [&](int64_t low, int64_t high) {
      return low + static_cast<int64_t>(Random(seed).Bits(drawn++) % (high - low + 1));
    };
    ConvSpec spec = {from(3, 4), from(1, 7), from(1, 37)};
    if (seed % 2 == 0) std::swap(spec.in_channels, spec.out_channels);
    for (const int axis : {1, 2}) {
      spec.window.kernel[axis] = from(1, 4);
      spec.window.input[axis] = from(4, 13);
      spec.window.stride[axis] = seed % 3 == 0 ? from(1, 3) : 1;
      spec.window.padding[axis] = from(0, spec.window.kernel[axis] - (seed % 3 == 0 ? 1 : 0));
    }
    SCOPED_TRACE(::testing::Message() << "seed " << seed);
    CheckConv(spec);
    own += SuitsDirectConv(spec) ? 1 : 0;
  }
  EXPECT_EQ(own, 40);
}

TEST(OwnConv, WideOnesWithStridesOrOneTapMatchTheReference) {
  CheckConv({3, 33, 41, 1, {{1, 29, 30}, {1, 3, 2}, {1, 2, 2}, {0, 1, 1}}});
  CheckConv({2, 35, 32, 1, {{1, 9, 8}, kOnes, {1, 2, 2}}});
  CheckConv({2, 35, 32, 1, {{1, 9, 8}}});
  CheckConv({2, 35, 32, 1, {{1, 2, 3}, kOnes, {1, 2, 2}, {0, 1, 1}}});  // As large as its output.
}

TEST(MaxPool, GivesTheGradientToTheFirstMaximumAndKeepsANan) {
  const PoolSpec spec = {PoolSpec::kMax, 5, 22, {{3, 21, 19}, {2, 3, 3}, {1, 2, 2}, {1, 1, 0}}};
  Array x = Normals(spec.input_values(), 1);
  for (float& value : x) value = value < -0.3F ? -INFINITY : std::round(value);
  x[777] = NAN;
  Array dy(spec.output_values());
  std::ranges::transform(Normals(spec.output_values(), 2), dy.begin(), std::roundf);
  const auto run = [&](Kernels& kernels) {
    std::array results = {Array(dy.size(), 9), Array(x.size(), 9)};
    Array choices(dy.size());
    kernels.Pool(spec, {At(x), At(results[0]), At(choices)});
    kernels.PoolBackward(spec, {At(x), At(results[0]), At(choices)}, At(dy), At(results[1]));
    std::ranges::replace_if(results[0], [](float value) { return std::isnan(value); }, 777);
    return results;
  };
  ReferenceKernels reference;
  const std::array<Array, 2> expected = run(reference);
  ASSERT_GT(std::ranges::count(expected[0], 777), 0);
  OnEveryTarget([&](Kernels& kernels) { EXPECT_EQ(run(kernels), expected); });
}

TEST(BatchNorm, KeepsItsDigitsFarFromZeroAndAfterAnOutlier) {
  constexpr int64_t kRows = 9001;
  constexpr int64_t kChannels = 22;
  Array x = Normals(kRows * kChannels, 1);
  for (int64_t row = 0; row < kRows; ++row) x[row * kChannels] += 20'000;
  x[1] = 1e4F;
  Array scale = Normals(kChannels, 2);
  Array shift = Normals(kChannels, 3);
  Array addend = Normals(std::ssize(x), 4);
  Array dy = Normals(std::ssize(x), 5);
  const auto run = [&](Kernels& kernels) {
    std::array<Array, 7> results;
    for (size_t i = 0; i < results.size(); ++i)
      results[i].assign(i < 3 ? x.size() : kChannels, NAN);
    auto& [y, dx, daddend, mean, variance, dscale, dshift] = results;
    const Normalization norm = {1,         kRows,    kChannels,    1e-5F,      At(x), At(scale),
                                At(shift), At(mean), At(variance), At(addend), true};
    kernels.BatchNorm(norm, /*training=*/true, At(y));
    kernels.BatchNormBackward(norm, {At(dy), At(dx), At(dscale), At(dshift), At(y), At(daddend)});
    Array again(y.size());
    kernels.BatchNorm(norm, /*training=*/false, At(again));
    EXPECT_EQ(again, y);
    return results;
  };
  ReferenceKernels reference;
  const std::array<Array, 7> expected = run(reference);
  OnEveryTarget([&](Kernels& kernels) {
    const std::array<Array, 7> found = run(kernels);
    for (size_t i = 0; i < found.size(); ++i)
      EXPECT_LT(Error(expected[i], found[i]), 1e-5) << "result " << i;
    for (int64_t c = 0; c < kChannels; ++c) EXPECT_NEAR(found[4][c] / expected[4][c], 1, 1e-5) << c;
  });
}

}  // namespace
}  // namespace lockstep
