// LayerNorm, which cuDNN's plain calls lack, and the glue for its BatchNorm.

#pragma once

#include <cmath>

#include "kernels/cuda/geometry.h"

namespace lockstep::cuda {

// As a term of a ColumnSumKernel, it gives the gradient of the scale.
struct LayerNormRows {
  LOCKSTEP_HOST_DEVICE float Factor(int64_t row) const {
    return 1 / sqrtf(variance[row] + epsilon);
  }
  LOCKSTEP_HOST_DEVICE float Standardized(int64_t row, int64_t column) const {
    return (x[row * width + column] - mean[row]) * Factor(row);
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
  LOCKSTEP_HOST_DEVICE void operator()(int64_t row) const {
    rows.dy == nullptr ? Forward(row) : Backward(row);
  }

  LOCKSTEP_HOST_DEVICE void Forward(int64_t row) const {
    const float* x = rows.x + row * rows.width;
    const auto width = static_cast<float>(rows.width);
    float mean = 0;
    float squares = 0;
    for (int64_t j = 0; j < rows.width; ++j) mean += x[j];
    mean /= width;
    for (int64_t j = 0; j < rows.width; ++j) squares += (x[j] - mean) * (x[j] - mean);
    rows.mean[row] = mean;
    rows.variance[row] = squares / width;
    for (int64_t j = 0; j < rows.width; ++j)
      to[row * rows.width + j] = rows.Standardized(row, j) * rows.scale[j] + rows.shift[j];
  }

  LOCKSTEP_HOST_DEVICE void Backward(int64_t row) const {
    const float* dy = rows.dy + row * rows.width;
    float sum = 0;
    float correlation = 0;
    for (int64_t j = 0; j < rows.width; ++j) {
      sum += dy[j] * rows.scale[j];
      correlation += rows(row, j) * rows.scale[j];
    }
    for (int64_t j = 0; j < rows.width; ++j) {
      to[row * rows.width + j] =
          (dy[j] * rows.scale[j] -
           (sum + rows.Standardized(row, j) * correlation) / static_cast<float>(rows.width)) *
          rows.Factor(row);
    }
  }

  LayerNormRows rows;
  float* to;
};

// Between a variance and 1 / sqrt(variance + epsilon), which is what cuDNN keeps. An item is a
// channel.
struct InverseDeviationKernel {
  LOCKSTEP_HOST_DEVICE void operator()(int64_t i) const {
    to[i] =
        to_variance ? fmaxf(0, 1 / (from[i] * from[i]) - epsilon) : 1 / sqrtf(from[i] + epsilon);
  }

  bool to_variance;
  float epsilon;
  const float* from;
  float* to;
};

}  // namespace lockstep::cuda
