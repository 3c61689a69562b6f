#include <algorithm>
#include <vector>

#include "kernels/reference/reference.h"
#include "kernels/reference/widened.h"
#include "kernels/reference/window.h"

namespace lockstep {
namespace {

// Calls visit(x, w, y) with the indices of every product y += x * w.
template <typename Visit>
void ForEachProduct(const ConvSpec& spec, Visit visit) {
  const int64_t group_in = spec.in_channels / spec.groups;
  const int64_t group_out = spec.out_channels / spec.groups;
  ForEachTap(spec.batch, spec.window, [&](int64_t output, int64_t tap, int64_t input) {
    for (int64_t out = 0; out < spec.out_channels; ++out) {
      for (int64_t in = 0; in < group_in; ++in) {
        visit(input * spec.in_channels + out / group_out * group_in + in,
              (out * group_in + in) * Volume(spec.window.kernel) + tap,
              output * spec.out_channels + out);
      }
    }
  });
}

}  // namespace

void ReferenceKernels::Conv(const ConvSpec& spec, DevicePtr x, DevicePtr weights, DevicePtr bias,
                            DevicePtr y) {
  if (x.is_bfloat16()) {
    Widened wide(*this);
    Conv(spec, wide.In(x, spec.input_values()), wide.In(weights, spec.weight_values()), bias,
         wide.Out(y, spec.output_values()));
    return;
  }
  std::vector<double> sums(spec.output_values());
  for (size_t i = 0; bias && i < sums.size(); ++i) sums[i] = bias.as()[i % spec.out_channels];
  ForEachProduct(spec, [&](int64_t in, int64_t w, int64_t out) {
    sums[out] += double{x.as()[in]} * weights.as()[w];
  });
  std::ranges::copy(sums, y.as());
}

void ReferenceKernels::ConvBackwardData(const ConvSpec& spec, DevicePtr dy, DevicePtr weights,
                                        DevicePtr dx) {
  if (dy.is_bfloat16()) {
    Widened wide(*this);
    ConvBackwardData(spec, wide.In(dy, spec.output_values()),
                     wide.In(weights, spec.weight_values()), wide.Out(dx, spec.input_values()));
    return;
  }
  std::vector<double> sums(spec.input_values());
  ForEachProduct(spec, [&](int64_t in, int64_t w, int64_t out) {
    sums[in] += double{dy.as()[out]} * weights.as()[w];
  });
  std::ranges::copy(sums, dx.as());
}

void ReferenceKernels::ConvBackwardWeights(const ConvSpec& spec, DevicePtr x, DevicePtr dy,
                                           DevicePtr dweights, DevicePtr dbias) {
  if (x.is_bfloat16()) {
    Widened wide(*this);
    ConvBackwardWeights(spec, wide.In(x, spec.input_values()), wide.In(dy, spec.output_values()),
                        dweights, dbias);
    return;
  }
  std::vector<double> sums(spec.weight_values());
  ForEachProduct(spec, [&](int64_t in, int64_t w, int64_t out) {
    sums[w] += double{x.as()[in]} * dy.as()[out];
  });
  std::ranges::copy(sums, dweights.as());
  if (dbias) SumRows(spec.output_values() / spec.out_channels, spec.out_channels, dy, dbias);
}

}  // namespace lockstep
