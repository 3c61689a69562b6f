#include <cmath>

#include "base/random.h"
#include "kernels/cpu/cpu.h"
#include "kernels/reference/reference.h"
#include "tests/support/status.h"
#include "tools/selftest/cases.h"
#include "tools/selftest/trial.h"

namespace lockstep {
namespace {

// The loss's slope along one value, between two offsets from it.
double MeasuredSlope(Trial& trial, Device& device, int64_t at, float below, float above) {
  const float saved = trial.tensors[at];
  trial.tensors[at] = saved + above;
  const double high = Must(trial.Run(device, true))[0];
  trial.tensors[at] = saved + below;
  const double low = Must(trial.Run(device, true))[0];
  trial.tensors[at] = saved;
  return (high - low) / (above - below);
}

// A large step may cross a kink and a small one suffers from rounding. If even the small one
// crosses a kink, it does so on one side only.
void CheckGradients(Trial trial, Device& device) {
  const std::vector<float> sums = Must(trial.Run(device, true));
  double largest = 0;
  for (int i = 0; i < trial.graph.tensors.size(); ++i) {
    if (trial.graph.tensors[i].kind() != proto::TensorSpec::WEIGHT ||
        trial.graph.tensors[i].is_frozen())
      continue;
    const Range range = trial.layout.TensorRange(i);
    for (int64_t n = 0; n < std::min<int64_t>(4, range.size()); ++n) {
      const int64_t at = range.begin + Shuffled(Random(i), range.size(), n);
      const double slope = sums[at];
      const auto agrees = [&](float below, float above, double rounding) {
        return std::abs(MeasuredSlope(trial, device, at, below, above) - slope) <=
               rounding + 2e-3 * std::abs(slope);
      };
      EXPECT_TRUE(agrees(-1e-2F, 1e-2F, 1e-4) || agrees(-1e-3F, 1e-3F, 1e-3) ||
                  agrees(0, 1e-3F, 1e-3) || agrees(-1e-3F, 0, 1e-3))
          << trial.graph.tensors[i].name() << "[" << at - range.begin << "] is " << slope
          << ", measured " << MeasuredSlope(trial, device, at, -1e-3F, 0) << " below and "
          << MeasuredSlope(trial, device, at, 0, 1e-3F) << " above";
      largest = std::max(largest, std::abs(slope));
    }
  }
  EXPECT_GT(largest, 0.02) << "the check would pass for a gradient of zeros";
}

class LayerTest : public ::testing::TestWithParam<LayerCase> {};

TEST_P(LayerTest, PassesTheGradientCheck) {
  ReferenceDevice reference;
  CheckGradients(Must(Trial::Of(GetParam().model, 3)), reference);
}

TEST_P(LayerTest, CpuMatchesTheReference) {
  for (const auto& [threads, batch] : {std::pair(1, 5), {1, 2}, {2, 37}}) {
    ASSERT_OK(
        CheckAgainstReference(Must(Trial::Of(GetParam().model, batch)), *MakeCpuDevice(threads)));
  }
}

TEST_P(LayerTest, CpuMatchesTheReferenceInBfloat16) {
  for (const auto& [threads, batch] : {std::pair(1, 2), {2, 37}}) {
    Trial trial = Must(Trial::Of(GetParam().model, batch));
    trial.UseBfloat16();
    ASSERT_OK(CheckAgainstReference(trial, *MakeCpuDevice(threads)));
  }
}

// All devices share the conversions, so only float32 can show a mistake in those.
TEST_P(LayerTest, Bfloat16StaysCloseToFloat32) {
  Trial trial = Must(Trial::Of(GetParam().model, 37));
  trial.UseBfloat16();
  ReferenceDevice reference;
  const std::vector<float> found = Must(trial.Run(reference, true));
  trial.is_bfloat16 = false;
  ASSERT_OK(trial.Compare(Must(trial.Run(reference, true)), found));
}

INSTANTIATE_TEST_SUITE_P(Layers, LayerTest, ::testing::ValuesIn(LayerCases()),
                         [](const auto& test) { return test.param.name; });

TEST(Trial, FindsAWrongValueAndANan) {
  const Trial trial = Must(Trial::Of(LayerCases()[0].model, 3));
  ReferenceDevice reference;
  const std::vector<float> expected = Must(trial.Run(reference, true));
  for (const float wrong : {expected[0] * 1.001F, NAN}) {
    std::vector<float> found = expected;
    found[0] = wrong;
    EXPECT_FALSE(trial.Compare(expected, found).ok());
  }
}

TEST(Executor, ABatchInPiecesGivesTheSumOfItsSamples) {
  // A sample has 100,000 activations, so that 9 take several pieces.
  const std::string model =
      "input { name: 'data' shape: [1, 100, 100] } layer { conv { channels: 10 kernel: 1 } } layer "
      "{ dropout { rate: 0.5 } }\n"
      "layer { global_average_pool {} } loss { type: cross_entropy } metric { type: accuracy }";
  const Trial whole = Must(Trial::Of(model, 9));
  ReferenceDevice reference;
  std::vector<float> total(whole.layout.total_values());
  for (int sample = 0; sample < 9; ++sample) {
    Trial one = Must(Trial::Of(model, 1));
    for (size_t i = 0; i < one.inputs.size(); ++i)
      std::copy_n(&whole.inputs[i][sample * one.inputs[i].size()], one.inputs[i].size(),
                  one.inputs[i].begin());
    std::ranges::transform(total, Must(one.Run(reference, true)), total.begin(), std::plus());
  }
  ASSERT_OK(whole.Compare(total, Must(whole.Run(reference, true))));
}

}  // namespace
}  // namespace lockstep
