#include <algorithm>
#include <vector>

#include "kernels/reference/reference.h"

namespace lockstep {

void ReferenceKernels::Stretch(const StretchSpec& spec, DevicePtr x, DevicePtr y) {
  for (int64_t row = 0; row < spec.outer * spec.new_length(); ++row) {
    const StretchSpec::Taps taps = spec.TapsOf(row % spec.new_length());
    const float* line = x.as() + row / spec.new_length() * spec.length * spec.inner;
    const float* first = line + taps.first * spec.inner;
    const float* second = line + taps.second * spec.inner;
    float* to = y.as() + row * spec.inner;
    for (int64_t i = 0; i < spec.inner; ++i)
      to[i] = (1 - taps.share) * first[i] + taps.share * second[i];
  }
}

void ReferenceKernels::StretchBackward(const StretchSpec& spec, DevicePtr dy, DevicePtr dx) {
  std::vector<double> line(spec.length * spec.inner);
  for (int64_t outer = 0; outer < spec.outer; ++outer) {
    std::ranges::fill(line, 0);
    for (int64_t place = 0; place < spec.new_length(); ++place) {
      const StretchSpec::Taps taps = spec.TapsOf(place);
      const float* from = dy.as() + (outer * spec.new_length() + place) * spec.inner;
      for (int64_t i = 0; i < spec.inner; ++i) {
        line[taps.first * spec.inner + i] += (1 - taps.share) * from[i];
        line[taps.second * spec.inner + i] += taps.share * from[i];
      }
    }
    std::ranges::copy(line, dx.as() + outer * std::ssize(line));
  }
}

}  // namespace lockstep
