// Losses and metrics. Each writes its own gradient, times `scale`, unless `gradient` is null.

#pragma once

#include "kernels/cuda/activation.h"

namespace lockstep::cuda {

// A score of single values, as a term of a ColumnSumKernel with one column.
struct ScoreTerm {
  LOCKSTEP_HOST_DEVICE float operator()(int64_t row, int64_t /*column*/) const {
    const float weight = weights == nullptr ? 1 : weights[row];
    if (weight != 0) return weight * Term(row, scale * weight);
    if (gradient != nullptr) gradient[row] = 0;
    return 0;
  }

  LOCKSTEP_HOST_DEVICE float Term(int64_t row, float factor) const {
    const float x = prediction[row];
    const float error = x - targets[row];
    if (kind == Score::kBinaryAccuracy) return (x > 0) == (targets[row] > 0.5F) ? 1 : 0;
    if (gradient != nullptr) {
      gradient[row] =
          factor * (kind == Score::kBinaryCrossEntropy ? Sigmoid(x) - targets[row]
                    : kind == Score::kSquaredError     ? 2 * error
                                                       : (error == 0 ? 0 : copysignf(1, error)));
    }
    if (kind == Score::kBinaryCrossEntropy)
      return fmaxf(x, 0) - x * targets[row] + log1pf(expf(-fabsf(x)));
    return kind == Score::kSquaredError ? error * error : fabsf(error);
  }

  Score::Kind kind;
  float scale;
  const float* prediction;
  const float* targets;
  const float* weights;
  float* gradient;
};

// A score of rows of logits. An item is one row, whose score goes to `scores`.
struct ClassScoreKernel {
  LOCKSTEP_HOST_DEVICE void operator()(int64_t row, Warp warp) const {
    const float weight = weights == nullptr ? 1 : weights[row];
    const float score = weight * (kind == Score::kTopK ? IsInTopK(row, warp)
                                                       : CrossEntropy(row, scale * weight, warp));
    warp.ForEach(1, [&](int64_t /*j*/) { scores[row] = score; });
  }

  LOCKSTEP_HOST_DEVICE float CrossEntropy(int64_t row, float factor, Warp warp) const {
    const float* logits = prediction + row * width;
    const float largest = warp.Max(width, [&](int64_t j) { return logits[j]; });
    const float total = warp.Sum(width, [&](int64_t j) { return expf(logits[j] - largest); });
    warp.ForEach(gradient == nullptr ? 0 : width, [&](int64_t j) {
      gradient[row * width + j] =
          factor * (expf(logits[j] - largest) / total - (j == classes[row] ? 1 : 0));
    });
    return logf(total) - (logits[classes[row]] - largest);
  }

  // A float counts exactly up to 2^24, the most classes that a model may have.
  LOCKSTEP_HOST_DEVICE float IsInTopK(int64_t row, Warp warp) const {
    const float* logits = prediction + row * width;
    const float own = logits[classes[row]];
    const float ahead = warp.Sum(width, [&](int64_t j) {
      return (j < classes[row] ? logits[j] >= own : logits[j] > own) ? 1.0F : 0.0F;
    });
    return ahead < static_cast<float>(k) ? 1 : 0;
  }

  Score::Kind kind;
  int64_t width, k;
  float scale;
  const float* prediction;
  const int32_t* classes;
  const float* weights;
  float* gradient;
  float* scores;
};

}  // namespace lockstep::cuda
