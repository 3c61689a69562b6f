// Lockstep's own CPU kernels against the reference.

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "base/random.h"
#include "kernels/cpu/direct_conv.h"
#include "kernels/cpu/held_weights.h"
#include "kernels/cpu/panel.h"
#include "kernels/cpu/small_image_conv.h"
#include "tests/kernels/cpu/against_reference.h"

namespace lockstep {
namespace {

// Each call gives the seed's next number from `low` to `high`.
auto Drawing(uint64_t seed) {
  return [seed, drawn = int64_t{0}](int64_t low, int64_t high) mutable {
    return low + static_cast<int64_t>(Random(seed).Bits(drawn++) % (high - low + 1));
  };
}

Window DrawnWindow(uint64_t seed, int64_t largest) {
  auto from = Drawing(~seed);
  Window window;
  for (const int axis : {1, 2}) {
    window.kernel[axis] = from(1, 4);
    window.input[axis] = from(4, largest);
    window.stride[axis] = seed % 3 == 0 ? from(1, 3) : 1;
    window.padding[axis] = from(0, window.kernel[axis] - (seed % 3 == 0 ? 1 : 0));
  }
  return window;
}

TEST(OwnConv, SeededSmallImagesMatchTheReference) {
  for (uint64_t seed = 0; seed < 20; ++seed) {
    auto from = Drawing(seed);
    ConvSpec spec = {from(36, 50), seed % 2 == 0 ? from(3, 9) : 8, 8 * from(1, 3), 1,
                     DrawnWindow(seed, 7)};
    spec.window.kernel[1 + seed % 2] = from(2, 4);
    SCOPED_TRACE(::testing::Message() << "seed " << seed);
    CheckConv(spec);
    OnEveryTarget(
        [&](Kernels& /*kernels*/) { EXPECT_EQ(SuitsSmallImageConv(spec), VectorLanes() <= 8); });
  }
}

TEST(OwnConv, SeededShapesWithFewChannelsMatchTheReference) {
  int own = 0;
  for (uint64_t seed = 0; seed < 40; ++seed) {
    auto from = Drawing(seed);
    ConvSpec spec = {from(3, 4), from(1, 7), from(1, 37)};
    if (seed % 2 == 0) std::swap(spec.in_channels, spec.out_channels);
    spec.window = DrawnWindow(seed, 13);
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

// For Winograd's method with one block and with several, the direct kernels, a small product, and
// oneDNN.
const std::array<ConvSpec, 9> kOneOfEachKind = {
    {{2, 64, 64, 1, {{1, 12, 12}, {1, 3, 3}, kOnes, {0, 1, 1}}},
     {4, 32, 35, 1, {{1, 20, 20}, {1, 3, 3}, kOnes, {0, 1, 1}}},
     {3, 3, 19, 1, {{1, 9, 8}, {1, 3, 3}}},
     {37, 8, 24, 1, {{1, 5, 4}, {1, 3, 3}, kOnes, {0, 1, 1}}},
     {5, 37, 37},
     {2, 35, 35, 1, {{1, 9, 8}}},
     {2, 17, 41, 1, {{1, 9, 8}, {1, 3, 3}, {1, 2, 2}, {0, 1, 1}}},
     {2, 24, 24, 24, {{1, 9, 8}, {1, 3, 3}, kOnes, {0, 1, 1}}},
     {2, 12, 20, 2, {{3, 5, 4}, {2, 2, 2}}}}};

TEST(HeldWeights, GiveTheSameBitsAndNeverOutlastTheirHold) {
  OnEveryTarget([](Kernels& kernels) {
    for (const ConvSpec& spec : kOneOfEachKind) {
      Array x = Normals(spec.input_values(), 1);
      Array weights(spec.weight_values());
      const auto both_ways = [&] {
        std::array results = {Array(spec.output_values(), NAN), Array(x.size(), NAN)};
        kernels.Conv(spec, At(x), At(weights), {}, At(results[0]));
        kernels.ConvBackwardData(spec, At(results[0]), At(weights), At(results[1]));
        return results;
      };
      for (uint64_t step = 0; step < 3; ++step) {
        std::ranges::copy(Normals(spec.weight_values(), step), weights.begin());
        const std::array<Array, 2> expected = both_ways();
        kernels.HoldWeights(true);
        for (int call = 0; call < 3; ++call) EXPECT_EQ(both_ways(), expected);
        kernels.HoldWeights(false);
      }
    }
  });
}

TEST(HeldWeights, ReorderOnceAHoldAndKeepOnlyWhatIsReadAgain) {
  HeldWeights held;
  int reorders = 0;
  const auto find = [&](const std::string& order, size_t bytes = 64) {
    return held.Find(&reorders, order, bytes, [&](void* /*to*/) { ++reorders; });
  };
  for (int hold = 1; hold <= 3; ++hold) {
    held.Hold(true);
    EXPECT_EQ(find("read once"), nullptr);
    for (int call = 0; call < 5; ++call) {
      EXPECT_EQ(find("read often") == nullptr, hold == 1 && call == 0);
      EXPECT_EQ(find("too large", size_t{1} << 30), nullptr);
    }
    EXPECT_EQ(reorders, hold);
    held.Hold(false);
    EXPECT_EQ(find("read often"), nullptr);
  }
}

TEST(NormalizedConv, MatchesTheReferenceAlsoForWhatIsNotFinite) {
  for (const ConvSpec& spec : kOneOfEachKind) {
    for (const int form : {0, 1, 2, 3}) {
      const auto run = [&](Kernels& kernels, float first_value) {
        Array x = Normals(spec.input_values(), 1);
        x[0] = first_value;
        Array weights = Normals(spec.weight_values(), 2);
        std::array<Array, 5> channels;
        for (size_t i = 0; i < channels.size(); ++i)
          channels[i] = Normals(spec.out_channels, 3 + i);
        auto& [bias, scale, shift, mean, variance] = channels;
        for (float& value : variance) value = 20 + value * value;
        Array addend = Normals(spec.output_values(), 9);
        Array y(addend.size(), NAN);
        kernels.HoldWeights(true);
        for (int call = 0; call < 3; ++call) {
          kernels.NormalizedConv(spec, At(x), At(weights), form == 1 ? DevicePtr() : At(bias),
                                 {spec.batch, Volume(spec.window.output()), spec.out_channels,
                                  1e-2F, At(y), At(scale), At(shift), At(mean), At(variance),
                                  form >= 2 ? At(addend) : DevicePtr(), form % 2 == 1});
        }
        kernels.HoldWeights(false);
        EXPECT_EQ(std::ranges::any_of(y, [](float value) { return value < 0; }), form % 2 == 0);
        return y;
      };
      ReferenceKernels reference;
      const Array expected = run(reference, 1);
      OnEveryTarget([&](Kernels& kernels) {
        EXPECT_LT(Error(expected, run(kernels, 1)), 2e-5) << spec.in_channels << ", " << form;
        EXPECT_TRUE(std::isnan(run(kernels, NAN)[0])) << spec.in_channels << ", " << form;
        for (const float infinity : {INFINITY, -INFINITY})
          EXPECT_EQ(run(kernels, infinity)[0], run(reference, infinity)[0]) << spec.in_channels;
      });
    }
  }
}

TEST(OwnConv, SmallProductsMatchTheReference) {
  for (const int64_t rows : {1, 4, 8, 16}) {
    for (const auto& [in, out] : {std::pair(1, 160), {40, 1}, {33, 17}, {3, 5}})
      CheckConv({rows, in, out});
  }
}

std::vector<Bfloat16> Halves(const Array& values) {
  std::vector<Bfloat16> halves(values.size());
  std::ranges::transform(values, halves.begin(), Bfloat16::Of);
  return halves;
}

using lockstep::At;
DevicePtr At(std::vector<Bfloat16>& values) {
  return DevicePtr(values.data(), /*is_bfloat16=*/true);
}

TEST(Bfloat16, RoundsToTheNearestAndFromATieToEvenAndKeepsANan) {
  constexpr float kUnit = 1.0F / 128;
  const auto nan = std::bit_cast<float>(0x7F800001);
  const Array given = {1 + kUnit / 2,
                       1 + 1.5F * kUnit,
                       -1 - 0.51F * kUnit,
                       1 + 0.49F * kUnit,
                       3.4e38F,
                       -INFINITY,
                       0,
                       nan};
  const Array expected = {1, 1 + 2 * kUnit, -1 - kUnit, 1, INFINITY, -INFINITY, 0, NAN};
  const auto check = [&](Kernels& kernels) {
    Array values(37);
    for (size_t i = 0; i < values.size(); ++i) values[i] = given[i % given.size()];
    std::vector<Bfloat16> halves(values.size() + 1, Bfloat16::Of(9));
    kernels.Round(std::ssize(values), At(values), At(halves));
    kernels.Round(std::ssize(values), At(values), At(values));
    for (size_t i = 0; i < values.size(); ++i) {
      const auto is_right = ::testing::NanSensitiveFloatNear(expected[i % given.size()], 0);
      EXPECT_THAT(values[i], is_right) << i;
      EXPECT_THAT(float{halves[i]}, is_right) << i;
    }
    EXPECT_EQ(float{halves.back()}, 9);
  };
  ReferenceKernels reference;
  check(reference);
  OnEveryTarget(check);
}

// Their emulation widens each layer's weights into memory that the next layer gets again.
TEST(Bfloat16, LayersOfOneShapeDoNotShareHeldWeights) {
  OnEveryTarget([](Kernels& kernels) {
    for (const ConvSpec& spec : kOneOfEachKind) {
      std::vector<Bfloat16> x = Halves(Normals(spec.input_values(), 1));
      std::vector<Bfloat16> y(spec.output_values());
      std::vector<Bfloat16> dx(x.size());
      std::vector<Array> layers;
      for (uint64_t seed = 0; seed < 6; ++seed)
        layers.push_back(Normals(spec.weight_values(), seed));
      const auto run = [&] {
        Array sums;
        sums.reserve(2 * layers.size());
        for (Array& weights : layers) {
          kernels.Conv(spec, At(x), At(weights), {}, At(y));
          kernels.ConvBackwardData(spec, At(y), At(weights), At(dx));
          sums.push_back(std::accumulate(y.begin(), y.end(), 0.0F));
          sums.push_back(std::accumulate(dx.begin(), dx.end(), 0.0F));
        }
        return sums;
      };
      const Array expected = run();
      kernels.HoldWeights(true);
      EXPECT_EQ(run(), expected) << spec.in_channels;
      kernels.HoldWeights(false);
    }
  });
}

// Activations may be off by one rounding. The weights' gradient is never rounded.
TEST(Bfloat16, ConvolutionsSumInFloat) {
  for (const ConvSpec& spec :
       {ConvSpec{2, 3, 20, 1, {{1, 17, 15}, {1, 7, 7}, {1, 2, 2}, {0, 3, 3}}},
        ConvSpec{2, 35, 32, 1, {{1, 9, 8}, {1, 3, 3}, kOnes, {0, 1, 1}}},
        ConvSpec{2, 64, 48, 1, {{1, 7, 7}, kOnes, {1, 2, 2}}},
        ConvSpec{3, 16, 16, 16, {{1, 6, 7}, {1, 3, 3}, kOnes, {0, 1, 1}}}, ConvSpec{45, 70, 33}}) {
    const auto run = [&](Kernels& kernels) {
      std::vector<Bfloat16> x = Halves(Normals(spec.input_values(), 1));
      std::vector<Bfloat16> dy = Halves(Normals(spec.output_values(), 2));
      std::vector<Bfloat16> y = Halves(Array(dy.size(), NAN));
      std::vector<Bfloat16> dx = Halves(Array(x.size(), NAN));
      Array weights = Normals(spec.weight_values(), 3);
      Array bias = Normals(spec.out_channels, 4);
      Array dweights(weights.size(), NAN);
      Array dbias(bias.size(), NAN);
      kernels.Conv(spec, At(x), At(weights), At(bias), At(y));
      kernels.ConvBackwardData(spec, At(dy), At(weights), At(dx));
      kernels.ConvBackwardWeights(spec, At(x), At(dy), At(dweights), At(dbias));
      return std::array{Array(y.begin(), y.end()), Array(dx.begin(), dx.end()), dweights, dbias};
    };
    ReferenceKernels reference;
    const std::array<Array, 4> expected = run(reference);
    OnEveryTarget([&](Kernels& kernels) {
      const std::array<Array, 4> found = run(kernels);
      for (size_t i = 0; i < found.size(); ++i)
        EXPECT_LT(Error(expected[i], found[i]), i < 2 ? 1.0 / 128 : 2e-5)
            << "result " << i << " of " << spec.in_channels;
      EXPECT_EQ(run(kernels), found);
    });
  }
}

TEST(Activations, AllKeepANan) {
  OnEveryTarget([](Kernels& kernels) {
    for (const int64_t at : {0, 17, 36}) {
      for (int kind = 0; kind <= static_cast<int>(Activation::kHardsigmoid); ++kind) {
        Array x = Normals(37, 1);
        x[at] = NAN;
        kernels.Activate(static_cast<Activation>(kind), 37, At(x), At(x));
        EXPECT_TRUE(std::isnan(x[at])) << kind;
        EXPECT_EQ(std::ranges::count_if(x, [](float value) { return std::isnan(value); }), 1);
      }
      Array logits = Normals(74, 1);
      Array shares(logits.size());
      logits[at] = NAN;
      kernels.Softmax(2, 37, At(logits), At(shares));
      EXPECT_TRUE(std::isnan(shares[5]));
      EXPECT_FALSE(std::isnan(shares[37]));
    }
  });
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
