// LayerNorm and BatchNorm. Arrays are [rows, width], and BatchNorm has statistics for each column.

#pragma once

#include "kernels/cuda/geometry.h"
#include "kernels/cuda/numbers.h"

namespace lockstep::cuda {

LOCKSTEP_HOST_DEVICE inline float InverseDeviation(float variance, float epsilon) {
  return 1 / sqrtf(variance + epsilon);
}

// As a term of a ColumnSumKernel, it gives the gradient of the scale.
struct LayerNormRows {
  LOCKSTEP_HOST_DEVICE float Standardized(int64_t row, int64_t column) const {
    return (x[row * width + column] - mean[row]) * InverseDeviation(variance[row], epsilon);
  }
  LOCKSTEP_HOST_DEVICE float operator()(int64_t row, int64_t column) const {
    return dy[row * width + column] * Standardized(row, column);
  }

  int64_t width;
  float epsilon;
  const float* x;
  const float* scale;
  const float* shift;
  float* mean;
  float* variance;
  const float* dy;
};

// An item is one row. Forward if `rows.dy` is null.
struct LayerNormKernel {
  LOCKSTEP_HOST_DEVICE void operator()(int64_t row, Warp warp) const {
    rows.dy == nullptr ? Forward(row, warp) : Backward(row, warp);
  }

  LOCKSTEP_HOST_DEVICE void Forward(int64_t row, Warp warp) const {
    const float* x = rows.x + row * rows.width;
    const auto width = static_cast<float>(rows.width);
    const float mean = warp.Sum(rows.width, [&](int64_t j) { return x[j]; }) / width;
    const float variance =
        warp.Sum(rows.width, [&](int64_t j) { return (x[j] - mean) * (x[j] - mean); }) / width;
    const float factor = InverseDeviation(variance, rows.epsilon);
    warp.ForEach(1, [&](int64_t /*j*/) {
      rows.mean[row] = mean;
      rows.variance[row] = variance;
    });
    warp.ForEach(rows.width, [&](int64_t j) {
      to[row * rows.width + j] = (x[j] - mean) * factor * rows.scale[j] + rows.shift[j];
    });
  }

  LOCKSTEP_HOST_DEVICE void Backward(int64_t row, Warp warp) const {
    const float* dy = rows.dy + row * rows.width;
    const float sum = warp.Sum(rows.width, [&](int64_t j) { return dy[j] * rows.scale[j]; });
    const float correlation =
        warp.Sum(rows.width, [&](int64_t j) { return rows(row, j) * rows.scale[j]; });
    warp.ForEach(rows.width, [&](int64_t j) {
      to[row * rows.width + j] =
          (dy[j] * rows.scale[j] -
           (sum + rows.Standardized(row, j) * correlation) / static_cast<float>(rows.width)) *
          InverseDeviation(rows.variance[row], rows.epsilon);
    });
  }

  LayerNormRows rows;
  float* to;
};

// As a term of a ColumnSumKernel it gives the sum that `kind` names.
struct BatchNormTerm {
  enum Kind : uint8_t { kVariance, kShiftGradient, kScaleGradient };

  LOCKSTEP_HOST_DEVICE float operator()(int64_t row, int64_t column) const {
    const int64_t i = row * width + column;
    if (kind == kVariance) return (x[i] - mean[column]) * (x[i] - mean[column]);
    return Gradient(i, column) * (kind == kShiftGradient ? 1 : Standardized(i, column));
  }

  LOCKSTEP_HOST_DEVICE float Standardized(int64_t i, int64_t column) const {
    return (x[i] - mean[column]) * factor[column];
  }
  // Fused by hand, so that every kernel rounds it alike and finds the ReLU open at the same places.
  LOCKSTEP_HOST_DEVICE float Normalized(int64_t i, int64_t column) const {
    return fmaf(Standardized(i, column), scale[column], shift[column]);
  }
  // From before the ReLU.
  LOCKSTEP_HOST_DEVICE float Gradient(int64_t i, int64_t column) const {
    return !rectifies || (y.is_null() ? Normalized(i, column) : y[i]) > 0 ? dy[i] : 0;
  }

  int64_t width;
  Numbers x;
  const float* mean;
  const float* factor;  // The inverse deviation.
  const float* scale;
  const float* shift;
  bool rectifies;
  Numbers y;
  Numbers dy;
  Kind kind;
};

// Turns variances into inverse deviations. An item is a column.
struct InverseDeviationKernel {
  LOCKSTEP_HOST_DEVICE void operator()(int64_t i) const {
    to[i] = InverseDeviation(variance[i], epsilon);
  }

  float epsilon;
  const float* variance;
  float* to;
};

// An item is one value of y.
struct BatchNormKernel {
  LOCKSTEP_HOST_DEVICE void operator()(int64_t i) const {
    float value = columns.Normalized(i, i % columns.width);
    if (!addend.is_null()) value += addend[i];
    y.Set(i, columns.rectifies && value <= 0 ? 0 : value);
  }

  BatchNormTerm columns;
  Numbers addend;
  Numbers y;
};

// An item is one value of dx.
struct BatchNormBackwardKernel {
  LOCKSTEP_HOST_DEVICE void operator()(int64_t i) const {
    const int64_t j = i % columns.width;
    const float gradient = columns.Gradient(i, j);
    if (!daddend.is_null()) daddend.Set(i, gradient);
    dx.Set(i, (gradient - (dshift[j] + columns.Standardized(i, j) * dscale[j]) / rows) *
                  columns.scale[j] * columns.factor[j]);
  }

  BatchNormTerm columns;
  float rows;
  const float* dscale;
  const float* dshift;
  Numbers dx;
  Numbers daddend;
};

// Kernels::SumStatistics, from the mean and the inverse deviation. An item is a column.
struct StatisticsKernel {
  LOCKSTEP_HOST_DEVICE void operator()(int64_t i) const {
    const float variance = 1 / (factor[i] * factor[i]) - epsilon;
    mean_sum[i] = mean_weight * mean[i];
    variance_sum[i] = variance_weight * (variance < 0 ? 0 : variance);
  }

  float epsilon, mean_weight, variance_weight;
  const float* mean;
  const float* factor;
  float* mean_sum;
  float* variance_sum;
};

}  // namespace lockstep::cuda
