// Activations and noise. An item is one value, unless stated.

#pragma once

#include <cmath>
#include <numbers>

#include "base/random.h"
#include "kernels/cuda/geometry.h"
#include "kernels/cuda/numbers.h"
#include "kernels/specs.h"

namespace lockstep::cuda {

LOCKSTEP_HOST_DEVICE inline float Sigmoid(float x) { return 1 / (1 + expf(-x)); }

LOCKSTEP_HOST_DEVICE inline float Activated(Activation kind, float x) {
  return kind == Activation::kRelu   ? (x < 0 ? 0 : x)
         : kind == Activation::kTanh ? tanhf(x)
                                     : Sigmoid(x);
}

// `gradient` times the derivative, from the function's value `y`.
LOCKSTEP_HOST_DEVICE inline float Through(Activation kind, float y, float gradient) {
  return kind == Activation::kRelu ? (y > 0 ? gradient : 0)
                                   : gradient * ((kind == Activation::kTanh ? 1 : y) - y * y);
}

struct ValueAndSlope {
  float value;
  float slope;
};

// For the kinds whose slope needs their input. All but ReLU6 are a gate, or x times one.
LOCKSTEP_HOST_DEVICE inline ValueAndSlope AtInput(Activation kind, float x) {
  if (kind == Activation::kRelu6) return {x < 0 ? 0 : x > 6 ? 6 : x, x > 0 && x < 6 ? 1.0F : 0.0F};
  ValueAndSlope gate = {x <= -3 ? 0 : x >= 3 ? 1 : x / 6 + 0.5F, fabsf(x) < 3 ? 1.0F / 6 : 0};
  if (kind == Activation::kHardsigmoid) return gate;
  if (kind == Activation::kSilu) gate = {Sigmoid(x), Sigmoid(x) * (1 - Sigmoid(x))};
  if (kind == Activation::kGelu) {
    constexpr float kRoot2 = std::numbers::sqrt2_v<float>;
    gate = {erfcf(-x / kRoot2) / 2, expf(-x * x / 2) * std::numbers::inv_sqrtpi_v<float> / kRoot2};
  }
  return {x * gate.value, gate.value + x * gate.slope};
}

// Forward if `dy` is null. Backward, `from` is as Kernels::ActivateBackward gets it.
struct ActivateKernel {
  LOCKSTEP_HOST_DEVICE void operator()(int64_t i) const {
    if (SlopeNeedsInput(kind)) {
      const ValueAndSlope at = AtInput(kind, from[i]);
      to.Set(i, dy.is_null() ? at.value : at.slope * dy[i]);
    } else {
      to.Set(i, dy.is_null() ? Activated(kind, from[i]) : Through(kind, from[i], dy[i]));
    }
  }

  Activation kind;
  Numbers from;
  Numbers dy;
  Numbers to;
};

// An item is one row. Forward if `dy` is null; backward, `from` is the forward pass's result.
struct SoftmaxKernel {
  LOCKSTEP_HOST_DEVICE void operator()(int64_t row, Warp warp) const {
    const float* values = from + row * width;
    float* results = to + row * width;
    if (dy == nullptr) {
      const float largest = warp.Max(width, [&](int64_t j) { return values[j]; });
      const float total = warp.Sum(width, [&](int64_t j) { return expf(values[j] - largest); });
      warp.ForEach(width, [&](int64_t j) { results[j] = expf(values[j] - largest) / total; });
    } else {
      const float* gradients = dy + row * width;
      const float mean = warp.Sum(width, [&](int64_t j) { return values[j] * gradients[j]; });
      warp.ForEach(width, [&](int64_t j) { results[j] = values[j] * (gradients[j] - mean); });
    }
  }

  int64_t width;
  const float* from;
  const float* dy;
  float* to;
};

// Dropout, or without `x` standard normal values.
struct NoiseKernel {
  LOCKSTEP_HOST_DEVICE void operator()(int64_t i) const {
    const Random random = Random(keys[i / width]).For(salt);
    y[i] = x == nullptr ? random.Normal(i % width)
                        : x[i] * (random.Uniform(i % width) < rate ? 0 : 1 / (1 - rate));
  }

  int64_t width;
  const uint64_t* keys;
  uint64_t salt;
  float rate;
  const float* x;
  float* y;
};

}  // namespace lockstep::cuda
