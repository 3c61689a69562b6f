// Holds the CPU's kernels against the reference, on every instruction set that this machine has.

#pragma once

#include <hwy/targets.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "base/random.h"
#include "kernels/cpu/cpu.h"
#include "kernels/reference/reference.h"
#include "tests/support/status.h"

namespace lockstep {

using Array = std::vector<float>;

inline Array Normals(int64_t count, uint64_t seed) {
  Array values(count);
  for (int64_t i = 0; i < count; ++i) values[i] = Random(seed).Normal(i);
  return values;
}

inline DevicePtr At(Array& values) { return DevicePtr(values.data()); }

// As a share of the largest expected value. A NaN gives infinity.
inline float Error(const Array& expected, const Array& found) {
  float largest = 1e-30F;
  float error = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    largest = std::max(largest, std::abs(expected[i]));
    error = std::isnan(found[i]) ? INFINITY : std::max(error, std::abs(found[i] - expected[i]));
  }
  return error / largest;
}

struct Operands {
  explicit Operands(const ConvSpec& spec)
      : x(Normals(spec.input_values(), 1)),
        weights(Normals(spec.weight_values(), 2)),
        bias(Normals(spec.out_channels, 3)),
        dy(Normals(spec.output_values(), 4)) {}
  Array x, weights, bias, dy;
};

// The output and the three gradients. Whatever is not written stays NaN.
inline std::array<Array, 4> AllPasses(const ConvSpec& spec, Operands operands, Kernels& kernels) {
  auto& [x, weights, bias, dy] = operands;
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

inline void CheckConv(const ConvSpec& spec) {
  ReferenceKernels reference;
  const Operands operands(spec);
  const std::array<Array, 4> expected = AllPasses(spec, operands, reference);
  OnEveryTarget([&](Kernels& kernels) {
    const std::array<Array, 4> found = AllPasses(spec, operands, kernels);
    for (size_t i = 0; i < found.size(); ++i)
      EXPECT_LT(Error(expected[i], found[i]), 2e-5) << "result " << i;
    EXPECT_EQ(AllPasses(spec, operands, kernels), found);
  });
}

}  // namespace lockstep
