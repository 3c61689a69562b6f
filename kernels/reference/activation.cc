#include "kernels/reference/activation.h"

#include "kernels/reference/reference.h"

namespace lockstep {

void ReferenceKernels::Activate(Activation kind, int64_t count, DevicePtr x, DevicePtr y) {
  for (int64_t i = 0; i < count; ++i) y.as()[i] = static_cast<float>(Activated(kind, x.as()[i]));
}

void ReferenceKernels::ActivateBackward(Activation kind, int64_t count, DevicePtr y, DevicePtr dy,
                                        DevicePtr dx) {
  for (int64_t i = 0; i < count; ++i)
    dx.as()[i] = static_cast<float>(SlopeAt(kind, y.as()[i]) * dy.as()[i]);
}

}  // namespace lockstep
