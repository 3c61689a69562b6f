#pragma once

#include <algorithm>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/bytes.h"
#include "base/shape.h"
#include "kernels/specs.h"

namespace lockstep {

// A convolution without groups or dilation, and with its weights in any order. With stride 1 the
// gradient of a convolution's input is such a one too, so one kernel serves both passes.
struct Correlation {
  static bool Describes(const ConvSpec& spec) {
    return spec.groups == 1 && spec.window.dilation == kOnes;
  }

  static Correlation Forward(const ConvSpec& spec) {
    const int64_t taps = Volume(spec.window.kernel);
    return {.spec = spec, .out_stride = spec.in_channels * taps, .in_stride = taps};
  }

  // Its padding may be negative.
  static Correlation BackwardData(const ConvSpec& forward) {
    Correlation result = Forward(forward);
    std::swap(result.spec.in_channels, result.spec.out_channels);
    std::swap(result.in_stride, result.out_stride);
    result.is_flipped = true;
    Window& window = result.spec.window;
    window.input = forward.window.output();
    for (int i = 0; i < 3; ++i) window.padding[i] = window.kernel[i] - 1 - window.padding[i];
    return result;
  }

  int64_t WeightAt(int64_t out, int64_t in, int64_t tap) const {
    return out * out_stride + in * in_stride +
           (is_flipped ? Volume(spec.window.kernel) - 1 - tap : tap);
  }

  // Writes the weights of `outs` as [taps, in channels, `width`], with zeros behind them.
  void Pack(const float* weights, Range outs, int64_t width, float* to) const {
    for (int64_t tap = 0; tap < Volume(spec.window.kernel); ++tap) {
      for (int64_t in = 0; in < spec.in_channels; ++in, to += width) {
        const float* first = weights + WeightAt(outs.begin, in, tap);
        for (int64_t out = 0; out < outs.size(); ++out) to[out] = first[out * out_stride];
        std::fill(to + outs.size(), to + width, 0.0F);
      }
    }
  }

  // For HeldWeights: tells this from any other way to read the same weights.
  std::string Order(std::string_view kernel) const {
    return absl::StrCat(kernel, BytesOf(spec.in_channels), BytesOf(spec.out_channels),
                        BytesOf(spec.window.kernel), BytesOf(is_flipped));
  }

  ConvSpec spec;
  int64_t out_stride = 0;
  int64_t in_stride = 0;
  bool is_flipped = false;
};

}  // namespace lockstep
