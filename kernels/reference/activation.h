#pragma once

#include <algorithm>
#include <cmath>
#include <numbers>

#include "kernels/specs.h"

namespace lockstep {

inline double Sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

inline double NormalShareBelow(double x) { return std::erfc(-x / std::numbers::sqrt2) / 2; }

inline double Activated(Activation kind, double x) {
  switch (kind) {
    case Activation::kRelu:
      return x < 0 ? 0 : x;
    case Activation::kTanh:
      return std::tanh(x);
    case Activation::kSigmoid:
      return Sigmoid(x);
    case Activation::kGelu:
      return x * NormalShareBelow(x);
    case Activation::kSilu:
      return x * Sigmoid(x);
    case Activation::kRelu6:
      return std::clamp(x, 0.0, 6.0);
    default:
      return (kind == Activation::kHardswish ? x : 1) * std::clamp(x / 6 + 0.5, 0.0, 1.0);
  }
}

// The derivative, from the function's value; or from its argument, if SlopeNeedsInput.
inline double SlopeAt(Activation kind, double at) {
  switch (kind) {
    case Activation::kRelu:
      return at > 0 ? 1 : 0;
    case Activation::kTanh:
      return 1 - at * at;
    case Activation::kSigmoid:
      return at * (1 - at);
    case Activation::kGelu:
      return NormalShareBelow(at) + at * std::exp(-at * at / 2) / std::sqrt(2 * std::numbers::pi);
    case Activation::kSilu:
      return Sigmoid(at) * (1 + at * (1 - Sigmoid(at)));
    case Activation::kRelu6:
      return at > 0 && at < 6 ? 1 : 0;
    case Activation::kHardswish:
      return std::abs(at) < 3 ? at / 3 + 0.5 : at > 0 ? 1 : 0;
    default:
      return std::abs(at) < 3 ? 1.0 / 6 : 0;
  }
}

}  // namespace lockstep
