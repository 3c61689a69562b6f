#include <algorithm>
#include <cmath>
#include <vector>

#include "kernels/reference/reference.h"
#include "kernels/reference/widened.h"

namespace lockstep {
namespace {

// BatchNorm and LayerNorm differ only in which values share their statistics.
struct Groups {
  int64_t count;
  int64_t size;
  int64_t group_stride;
  int64_t value_stride;

  int64_t At(int64_t group, int64_t i) const { return group * group_stride + i * value_stride; }
};

Groups ByChannel(const Normalization& norm) {
  return {norm.channels, norm.rows(), 1, norm.channels};
}
Groups ByRow(const Normalization& norm) { return {norm.rows(), norm.channels, norm.channels, 1}; }

double InverseDeviation(const Normalization& norm, int64_t group) {
  return 1 / std::sqrt(double{norm.variance.as()[group]} + norm.epsilon);
}

double Standardized(const Normalization& norm, int64_t group, int64_t at) {
  return (double{norm.x.as()[at]} - norm.mean.as()[group]) * InverseDeviation(norm, group);
}

void Measure(const Normalization& norm, const Groups& groups) {
  const auto size = static_cast<double>(groups.size);
  for (int64_t group = 0; group < groups.count; ++group) {
    double mean = 0;
    double variance = 0;
    for (int64_t i = 0; i < groups.size; ++i) mean += norm.x.as()[groups.At(group, i)] / size;
    for (int64_t i = 0; i < groups.size; ++i)
      variance += std::pow(norm.x.as()[groups.At(group, i)] - mean, 2) / size;
    norm.mean.as()[group] = static_cast<float>(mean);
    norm.variance.as()[group] = static_cast<float>(variance);
  }
}

void Normalize(const Normalization& norm, const Groups& groups, DevicePtr y) {
  for (int64_t group = 0; group < groups.count; ++group) {
    for (int64_t i = 0; i < groups.size; ++i) {
      const int64_t at = groups.At(group, i);
      const int64_t channel = at % norm.channels;
      y.as()[at] = static_cast<float>(Standardized(norm, group, at) * norm.scale.as()[channel] +
                                      norm.shift.as()[channel]);
    }
  }
}

void NormalizeBackward(const Normalization& norm, const Groups& groups,
                       const NormalizationGradients& gradients) {
  std::vector<double> dscale(norm.channels);
  std::vector<double> dshift(norm.channels);
  const auto scaled = [&](int64_t at) {
    return double{gradients.dy.as()[at]} * norm.scale.as()[at % norm.channels];
  };
  for (int64_t group = 0; group < groups.count; ++group) {
    double mean = 0;
    double correlation = 0;
    for (int64_t i = 0; i < groups.size; ++i) {
      const int64_t at = groups.At(group, i);
      dshift[at % norm.channels] += gradients.dy.as()[at];
      dscale[at % norm.channels] += gradients.dy.as()[at] * Standardized(norm, group, at);
      mean += scaled(at) / static_cast<double>(groups.size);
      correlation += scaled(at) * Standardized(norm, group, at) / static_cast<double>(groups.size);
    }
    for (int64_t i = 0; i < groups.size; ++i) {
      const int64_t at = groups.At(group, i);
      gradients.dx.as()[at] =
          static_cast<float>((scaled(at) - mean - Standardized(norm, group, at) * correlation) *
                             InverseDeviation(norm, group));
    }
  }
  std::ranges::copy(dscale, gradients.dscale.as());
  std::ranges::copy(dshift, gradients.dshift.as());
}

}  // namespace

void ReferenceKernels::BatchNorm(const Normalization& norm, bool training, DevicePtr y) {
  const int64_t count = norm.rows() * norm.channels;
  if (y.is_bfloat16()) {
    Widened wide(*this);
    Normalization floats = norm;
    floats.x = wide.In(norm.x, count);
    floats.addend = wide.In(norm.addend, count);
    BatchNorm(floats, training, wide.Out(y, count));
    return;
  }
  if (training) Measure(norm, ByChannel(norm));
  Normalize(norm, ByChannel(norm), y);
  if (norm.addend) Add(count, y, norm.addend, y);
  if (norm.rectifies) Activate(Activation::kRelu, count, y, y);
}

void ReferenceKernels::BatchNormBackward(const Normalization& norm,
                                         const NormalizationGradients& gradients) {
  const int64_t count = norm.rows() * norm.channels;
  if (norm.x.is_bfloat16()) {
    Widened wide(*this);
    Normalization floats = norm;
    floats.x = wide.In(norm.x, count);
    BatchNormBackward(floats, {wide.In(gradients.dy, count), wide.Out(gradients.dx, count),
                               gradients.dscale, gradients.dshift, wide.In(gradients.y, count),
                               wide.Out(gradients.daddend, count)});
    return;
  }
  std::vector<float> values(norm.rectifies ? count : 0);
  NormalizationGradients inner = gradients;
  if (norm.rectifies) {
    inner.dy = DevicePtr(values.data());
    if (!gradients.y) Normalize(norm, ByChannel(norm), inner.dy);
    ActivateBackward(Activation::kRelu, count, gradients.y ? gradients.y : inner.dy, gradients.dy,
                     inner.dy);
  }
  if (gradients.daddend) Copy(count, inner.dy, gradients.daddend);
  NormalizeBackward(norm, ByChannel(norm), inner);
}

void ReferenceKernels::SumStatistics(const Normalization& norm, DevicePtr means,
                                     DevicePtr variances) {
  Scale(norm.channels, norm.mean_weight(), norm.mean, means);
  Scale(norm.channels, norm.variance_weight(), norm.variance, variances);
}

void ReferenceKernels::LayerNorm(const Normalization& norm, DevicePtr y) {
  Measure(norm, ByRow(norm));
  Normalize(norm, ByRow(norm), y);
}

void ReferenceKernels::LayerNormBackward(const Normalization& norm,
                                         const NormalizationGradients& gradients) {
  NormalizeBackward(norm, ByRow(norm), gradients);
}

}  // namespace lockstep
