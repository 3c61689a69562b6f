#include <algorithm>
#include <cmath>
#include <vector>

#include "kernels/reference/reference.h"
#include "kernels/reference/widened.h"
#include "kernels/reference/window.h"

namespace lockstep {

// A choice is the number of the tap that held the maximum.
void ReferenceKernels::Pool(const PoolSpec& spec, const PoolArrays& arrays) {
  if (arrays.x.is_bfloat16()) {
    Widened wide(*this);
    Pool(spec, {wide.In(arrays.x, spec.input_values()), wide.Out(arrays.y, spec.output_values()),
                arrays.choices});
    return;
  }
  const auto [x, y, choices] = arrays;
  const bool is_max = spec.kind == PoolSpec::kMax;
  std::vector<double> results(spec.output_values());
  if (is_max) std::fill_n(choices.as<int32_t>(), results.size(), -1);
  ForEachTap(spec.batch, spec.window, [&](int64_t output, int64_t tap, int64_t input) {
    for (int64_t channel = 0; channel < spec.channels; ++channel) {
      const double value = x.as()[input * spec.channels + channel];
      const int64_t at = output * spec.channels + channel;
      if (!is_max) {
        results[at] += value / static_cast<double>(Volume(spec.window.kernel));
      } else if (choices.as<int32_t>()[at] < 0 || value > results[at] || std::isnan(value)) {
        results[at] = value;
        choices.as<int32_t>()[at] = static_cast<int32_t>(tap);
      }
    }
  });
  std::ranges::copy(results, y.as());
}

void ReferenceKernels::PoolBackward(const PoolSpec& spec, const PoolArrays& forward, DevicePtr dy,
                                    DevicePtr dx) {
  if (dy.is_bfloat16()) {
    Widened wide(*this);
    PoolBackward(spec, {.choices = forward.choices}, wide.In(dy, spec.output_values()),
                 wide.Out(dx, spec.input_values()));
    return;
  }
  const DevicePtr choices = forward.choices;
  std::vector<double> sums(spec.input_values());
  ForEachTap(spec.batch, spec.window, [&](int64_t output, int64_t tap, int64_t input) {
    for (int64_t channel = 0; channel < spec.channels; ++channel) {
      const int64_t at = output * spec.channels + channel;
      double& sum = sums[input * spec.channels + channel];
      if (spec.kind == PoolSpec::kAverage) {
        sum += dy.as()[at] / static_cast<double>(Volume(spec.window.kernel));
      } else if (choices.as<int32_t>()[at] == tap) {
        sum += dy.as()[at];
      }
    }
  });
  std::ranges::copy(sums, dx.as());
}

}  // namespace lockstep
