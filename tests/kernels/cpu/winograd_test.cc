#include "kernels/cpu/winograd.h"

#include <bit>

#include "tests/kernels/cpu/against_reference.h"

namespace lockstep {
namespace {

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

constexpr double kTolerance = 2e-3;

// Each result is held against the size of its own terms, not against the largest result.
void CheckEachResult(const ConvSpec& spec, const Operands& operands,
                     double weights_tolerance = kTolerance) {
  ReferenceKernels reference;
  const std::array<Array, 4> expected = AllPasses(spec, operands, reference);
  Operands squared = operands;
  for (Array* values : {&squared.x, &squared.weights, &squared.bias, &squared.dy})
    std::ranges::transform(*values, values->begin(), [](float value) { return value * value; });
  const std::array<Array, 4> squares = AllPasses(spec, squared, reference);
  OnEveryTarget([&](Kernels& kernels) {
    const std::array<Array, 4> found = AllPasses(spec, operands, kernels);
    for (size_t pass = 0; pass < found.size(); ++pass) {
      int wrong = 0;
      for (size_t i = 0; i < found[pass].size(); ++i) {
        const float error = std::abs(found[pass][i] - expected[pass][i]);
        const bool is_right = std::isfinite(expected[pass][i])
                                  ? error <= (pass == 2 ? weights_tolerance : kTolerance) *
                                                 std::sqrt(squares[pass][i])
                                  : !std::isfinite(found[pass][i]);
        wrong += is_right ? 0 : 1;
      }
      EXPECT_EQ(wrong, 0) << "in result " << pass;
    }
  });
}

class Outliers : public ::testing::TestWithParam<ConvSpec> {
 protected:
  // The error is greatest just below the size that is noticed.
  static constexpr std::array kSizes = {3e2F, 2e3F, -9999.0F, 1e5F, 1e7F};

  void SetUp() override { ASSERT_TRUE(SuitsWinograd(GetParam())); }

  // Outliers in dy count only where they spoil many gradients, which is less keen. An input
  // that is nearly 0 would look like one more of those.
  static void CheckWithOutliersInDy(const ConvSpec& spec, Operands operands) {
    for (float& value : operands.x) value += value == 0 ? 0 : std::copysign(0.1F, value);
    CheckEachResult(spec, operands, /*weights_tolerance=*/2e-2);
  }

  // Sets channel 1, or all channels, at the positions of a seeded scatter.
  static void Plant(float value, int64_t channels, bool is_in_all, Array& values) {
    for (int64_t position = 0; position < std::ssize(values) / channels; ++position) {
      if (Random(5).Bits(position) % 41 != 0) continue;
      std::fill_n(&values[position * channels + (is_in_all ? 0 : 1)], is_in_all ? channels : 1,
                  value);
    }
  }
};

TEST_P(Outliers, SpoilNoResultThatTheyHaveNoPartIn) {
  const ConvSpec& spec = GetParam();
  for (const float size : kSizes) {
    SCOPED_TRACE(size);
    for (const bool is_in_all : {false, true}) {
      Operands in_x(spec);
      Plant(size, spec.in_channels, is_in_all, in_x.x);
      CheckEachResult(spec, in_x);
      Operands in_dy(spec);
      Plant(size, spec.out_channels, is_in_all, in_dy.dy);
      CheckWithOutliersInDy(spec, in_dy);
    }
  }
}

// As behind a saturated tanh: the outputs that a fill value reaches have no gradient, in all
// channels or in a single one.
TEST_P(Outliers, WithoutAGradientLeaveThatOfTheWeightsAlone) {
  const ConvSpec& spec = GetParam();
  Operands marks(spec);
  std::ranges::fill(marks.x, 0);
  std::ranges::fill(marks.bias, 0);
  Plant(1, spec.in_channels, /*is_in_all=*/false, marks.x);
  ReferenceKernels reference;
  const Array reached = AllPasses(spec, marks, reference)[0];
  for (const float size : kSizes) {
    for (const int64_t every : {int64_t{1}, spec.out_channels}) {
      SCOPED_TRACE(::testing::Message() << size << " in every " << every);
      Operands operands(spec);
      Plant(size, spec.in_channels, /*is_in_all=*/false, operands.x);
      for (int64_t i = 0; i < std::ssize(reached); ++i) {
        if (reached[i] != 0 && i % spec.out_channels % every == 0) operands.dy[i] = 0;
      }
      CheckEachResult(spec, operands);
    }
  }
}

// Only a corner of each plane is data, and only there has the first filter a gradient.
TEST_P(Outliers, AreFoundWhereTheyAreMostOfAChannel) {
  const ConvSpec& spec = GetParam();
  const auto [depth, height, width] = spec.window.input;
  for (const float size : {-9999.0F, 1e7F}) {
    Operands operands(spec);
    for (int64_t position = 0; position < spec.input_values() / spec.in_channels; ++position) {
      const int64_t distance = std::max(position % width, position / width % height);
      float& value = operands.x[position * spec.in_channels];
      value = distance < 3 ? std::copysign(1.0F, value) : size;
      if (distance + spec.window.padding[2] >= 3) operands.dy[position * spec.out_channels] = 0;
    }
    CheckEachResult(spec, operands);
  }
}

// As with a fill value whose own label is ignored, or a huge gradient where a ReLU was shut.
TEST_P(Outliers, ThatMeetAZeroLeaveTheMiddleTapAlone) {
  const ConvSpec& spec = GetParam();
  for (const float size : kSizes) {
    SCOPED_TRACE(size);
    Operands in_x(spec);
    Plant(size, spec.in_channels, /*is_in_all=*/false, in_x.x);
    Plant(0, spec.out_channels, /*is_in_all=*/true, in_x.dy);
    CheckEachResult(spec, in_x);
    Operands in_dy(spec);
    Plant(0, spec.in_channels, /*is_in_all=*/true, in_dy.x);
    Plant(size, spec.out_channels, /*is_in_all=*/false, in_dy.dy);
    CheckWithOutliersInDy(spec, in_dy);
  }
}

// Only one output channel sees the outliers, and its neighbour is larger all over.
TEST_P(Outliers, AreFoundWhereEachChannelKeepsToItself) {
  const ConvSpec& spec = GetParam();
  const int64_t taps = Volume(spec.window.kernel);
  for (const float size : kSizes) {
    SCOPED_TRACE(size);
    Operands operands(spec);
    for (int64_t i = 0; i < spec.weight_values(); ++i)
      operands.weights[i] = i / taps % spec.in_channels == i / taps / spec.in_channels ? 1 : 0;
    for (int64_t i = 0; i < spec.input_values(); i += spec.in_channels) operands.x[i] *= 1e9F;
    Plant(size, spec.in_channels, /*is_in_all=*/false, operands.x);
    CheckEachResult(spec, operands);
  }
}

TEST_P(Outliers, ThatAreNotFiniteStayInTheirWindows) {
  const ConvSpec& spec = GetParam();
  for (const float value : {NAN, INFINITY}) {
    Operands operands(spec);
    Plant(value, spec.in_channels, /*is_in_all=*/false, operands.x);
    CheckEachResult(spec, operands);
  }
}

TEST(SparseConv, GivesExactZerosToTapsThatMeetOnlyZeros) {
  const ConvSpec spec = {2, 32, 64, 1, {{1, 12, 12}, {1, 3, 3}, kOnes, {0, 1, 1}}};
  Operands operands(spec);
  // In channel 0, only the second row has a gradient, and the row of inputs above it is empty.
  for (int64_t position = 0; position < spec.output_values() / spec.out_channels; ++position) {
    const int64_t row = position / 12 % 12;
    if (row != 1) operands.dy[position * spec.out_channels] = 0;
    if (row == 0) std::fill_n(&operands.x[position * spec.in_channels], spec.in_channels, 0);
  }
  CheckEachResult(spec, operands);
}

TEST_P(Outliers, AreSeldomSeenInOrdinaryValues) {
  const ConvSpec& spec = GetParam();
  Operands operands(spec);
  auto& [x, weights, bias, dy] = operands;
  Scratch scratch;
  HeldWeights held;
  EXPECT_THAT(WinogradBackwardWeights(spec, x.data(), dy.data(), Array(weights).data(), scratch),
              ::testing::IsEmpty());
  const OutputMarks marks = WinogradConv(Correlation::Forward(spec), x.data(), weights.data(),
                                         bias.data(), dy.data(), scratch, held);
  int64_t count = 0;
  for (int64_t panel = 0; panel < marks.num_panels(); ++panel) {
    for (const uint32_t word : marks.WordsOf(panel)) count += std::popcount(word);
  }
  EXPECT_LT(count, spec.output_values() / 200);
}

INSTANTIATE_TEST_SUITE_P(
    Shapes, Outliers,
    ::testing::Values(ConvSpec{2, 64, 67, 1, {{1, 11, 12}, {1, 3, 3}, kOnes, {0, 1, 1}}},
                      ConvSpec{4, 32, 2, 1, {{1, 22, 24}, {1, 3, 3}, kOnes, {0, 1, 1}}},
                      ConvSpec{2, 33, 30, 1, {{1, 10, 12}, {1, 5, 5}, kOnes, {0, 2, 2}}},
                      ConvSpec{1, 32, 16, 1, {{4, 8, 8}, {5, 5, 5}, kOnes, {2, 2, 2}}},
                      ConvSpec{1, 32, 33, 1, {{3, 8, 12}, {3, 3, 3}, kOnes, {1, 1, 1}}}));

}  // namespace
}  // namespace lockstep
