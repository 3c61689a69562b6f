// Activations and noise. An item is one value.

#pragma once

#include <cmath>

#include "base/random.h"
#include "kernels/cuda/geometry.h"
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

// Forward if `dy` is null. Backward, `from` is the forward pass's result.
struct ActivateKernel {
  LOCKSTEP_HOST_DEVICE void operator()(int64_t i) const {
    to[i] = dy == nullptr ? Activated(kind, from[i]) : Through(kind, from[i], dy[i]);
  }

  Activation kind;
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
