#pragma once

#include <cmath>

#include "kernels/specs.h"

namespace lockstep {

inline double Sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

inline double Activated(Activation kind, double x) {
  if (kind == Activation::kRelu) return x < 0 ? 0 : x;
  return kind == Activation::kTanh ? std::tanh(x) : Sigmoid(x);
}

// The derivative, from the function's value.
inline double SlopeAt(Activation kind, double y) {
  if (kind == Activation::kRelu) return y > 0 ? 1 : 0;
  return kind == Activation::kTanh ? 1 - y * y : y * (1 - y);
}

}  // namespace lockstep
