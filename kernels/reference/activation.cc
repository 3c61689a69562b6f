#include "kernels/reference/activation.h"

#include "kernels/reference/reference.h"
#include "kernels/reference/widened.h"

namespace lockstep {

void ReferenceKernels::Activate(Activation kind, int64_t count, DevicePtr x, DevicePtr y) {
  if (x.is_bfloat16()) {
    Widened wide(*this);
    Activate(kind, count, wide.In(x, count), wide.Out(y, count));
    return;
  }
  for (int64_t i = 0; i < count; ++i) y.as()[i] = static_cast<float>(Activated(kind, x.as()[i]));
}

void ReferenceKernels::ActivateBackward(Activation kind, int64_t count, DevicePtr y, DevicePtr dy,
                                        DevicePtr dx) {
  if (y.is_bfloat16()) {
    Widened wide(*this);
    ActivateBackward(kind, count, wide.In(y, count), wide.In(dy, count), wide.Out(dx, count));
    return;
  }
  for (int64_t i = 0; i < count; ++i)
    dx.as()[i] = static_cast<float>(SlopeAt(kind, y.as()[i]) * dy.as()[i]);
}

void ReferenceKernels::Softmax(int64_t rows, int64_t width, DevicePtr x, DevicePtr y) {
  for (int64_t first = 0; first < rows * width; first += width) {
    const float* logits = x.as() + first;
    const double largest = *std::max_element(logits, logits + width);
    double total = 0;
    for (int64_t j = 0; j < width; ++j) total += std::exp(logits[j] - largest);
    for (int64_t j = 0; j < width; ++j)
      y.as()[first + j] = static_cast<float>(std::exp(logits[j] - largest) / total);
  }
}

void ReferenceKernels::SoftmaxBackward(int64_t rows, int64_t width, DevicePtr y, DevicePtr dy,
                                       DevicePtr dx) {
  for (int64_t first = 0; first < rows * width; first += width) {
    double mean = 0;
    for (int64_t at = first; at < first + width; ++at) mean += double{y.as()[at]} * dy.as()[at];
    for (int64_t at = first; at < first + width; ++at)
      dx.as()[at] = static_cast<float>(y.as()[at] * (dy.as()[at] - mean));
  }
}

}  // namespace lockstep
