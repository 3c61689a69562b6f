#include <algorithm>

#include "kernels/reference/reference.h"

namespace lockstep {
namespace {

void CopyOrZero(DevicePtr from, int64_t count, DevicePtr to) {
  if (!from) {
    std::fill_n(to.as(), count, 0.0F);
  } else if (from != to) {
    std::copy_n(from.as(), count, to.as());
  }
}

}  // namespace

void ReferenceKernels::ByLength(const Ragged& spec, DevicePtr within, DevicePtr beyond,
                                DevicePtr to) {
  for (int64_t row = 0; row < spec.samples * spec.steps; ++row) {
    const bool is_within =
        spec.first_step + row % spec.steps < spec.lengths.as<int32_t>()[row / spec.steps];
    CopyOrZero((is_within ? within : beyond) + row * spec.width, spec.width, to + row * spec.width);
  }
}

void ReferenceKernels::LastStep(const Ragged& spec, DevicePtr x, DevicePtr y) {
  for (int64_t sample = 0; sample < spec.samples; ++sample) {
    const int64_t length = spec.lengths.as<int32_t>()[sample];
    CopyOrZero(length > 0 ? x + (sample * spec.steps + length - 1) * spec.width : DevicePtr(),
               spec.width, y + sample * spec.width);
  }
}

void ReferenceKernels::LastStepBackward(const Ragged& spec, DevicePtr dy, DevicePtr dx) {
  for (int64_t row = 0; row < spec.samples * spec.steps; ++row) {
    const int64_t sample = row / spec.steps;
    const bool is_last = row % spec.steps + 1 == spec.lengths.as<int32_t>()[sample];
    CopyOrZero(is_last ? dy + sample * spec.width : DevicePtr(), spec.width, dx + row * spec.width);
  }
}

}  // namespace lockstep
