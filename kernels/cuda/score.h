// Losses and metrics, as terms of a ColumnSumKernel with one column. Each writes its own gradient.

#pragma once

#include "kernels/cuda/activation.h"

namespace lockstep::cuda {

// A row is one row of logits if the targets are classes, and else one value.
struct ScoreTerm {
  LOCKSTEP_HOST_DEVICE float operator()(int64_t row, int64_t /*column*/) const {
    if (kind == Score::kCrossEntropy) return CrossEntropy(row);
    if (kind == Score::kTopK) return IsInTopK(row) ? 1 : 0;
    const float x = prediction[row];
    const float error = x - targets[row];
    if (kind == Score::kBinaryAccuracy) return (x > 0) == (targets[row] > 0.5F) ? 1 : 0;
    if (gradient != nullptr) {
      gradient[row] =
          scale * (kind == Score::kBinaryCrossEntropy ? Sigmoid(x) - targets[row]
                   : kind == Score::kSquaredError     ? 2 * error
                                                      : (error == 0 ? 0 : copysignf(1, error)));
    }
    if (kind == Score::kBinaryCrossEntropy)
      return fmaxf(x, 0) - x * targets[row] + log1pf(expf(-fabsf(x)));
    return kind == Score::kSquaredError ? error * error : fabsf(error);
  }

  LOCKSTEP_HOST_DEVICE float CrossEntropy(int64_t row) const {
    const float* logits = prediction + row * width;
    float largest = logits[0];
    for (int64_t j = 1; j < width; ++j) largest = fmaxf(largest, logits[j]);
    float total = 0;
    for (int64_t j = 0; j < width; ++j) total += expf(logits[j] - largest);
    for (int64_t j = 0; gradient != nullptr && j < width; ++j) {
      gradient[row * width + j] =
          scale * (expf(logits[j] - largest) / total - (j == classes[row] ? 1 : 0));
    }
    return logf(total) - (logits[classes[row]] - largest);
  }

  LOCKSTEP_HOST_DEVICE bool IsInTopK(int64_t row) const {
    const float* logits = prediction + row * width;
    const float own = logits[classes[row]];
    int64_t ahead = 0;
    for (int64_t j = 0; j < width; ++j)
      ahead += (j < classes[row] ? logits[j] >= own : logits[j] > own) ? 1 : 0;
    return ahead < k;
  }

  Score::Kind kind;
  int64_t width, k;
  float scale;
  const float* prediction;
  const float* targets;  // These two are the same array.
  const int32_t* classes;
  float* gradient;
};

}  // namespace lockstep::cuda
