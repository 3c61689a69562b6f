// Kernels that slide a window: pooling, and the two halves of a convolution that are no product.
// A position counts through the whole batch, and a tap through the window.

#pragma once

#include "kernels/cuda/geometry.h"
#include "kernels/cuda/numbers.h"
#include "kernels/specs.h"

namespace lockstep::cuda {

struct Slide {
  explicit Slide(const Window& of) : window(of), output(of.output()), taps(Volume(of.kernel)) {}

  // The input's position that a tap of the output's `position` reads, or -1 in the padding.
  LOCKSTEP_HOST_DEVICE int64_t InputOf(int64_t position, int64_t tap) const {
    int64_t input = 0;
    int64_t stride = 1;
    for (int i = 2; i >= 0; --i) {
      const int64_t at = position % output[i] * window.stride[i] +
                         tap % window.kernel[i] * window.dilation[i] - window.padding[i];
      if (at < 0 || at >= window.input[i]) return -1;
      input += at * stride;
      stride *= window.input[i];
      position /= output[i];
      tap /= window.kernel[i];
    }
    return input + position * stride;
  }

  // The sum of term(position, tap) over all for which InputOf gives `input`, in a fixed order.
  template <int kAxis = 0, typename Term>
  LOCKSTEP_HOST_DEVICE float SumOverReaders(int64_t input, Term term, int64_t position = 0,
                                            int64_t tap = 0) const {
    if constexpr (kAxis == 3) {
      return term(input / Volume(window.input) * Volume(output) + position, tap);
    } else {
      const int64_t inner = (kAxis < 1 ? window.input[1] : 1) * (kAxis < 2 ? window.input[2] : 1);
      const int64_t at = input / inner % window.input[kAxis] + window.padding[kAxis];
      const int64_t stride = window.stride[kAxis];
      const int64_t dilation = window.dilation[kAxis];
      float sum = 0;
      for (int64_t reader = std::min(at / stride, output[kAxis] - 1);
           reader >= 0 && at - reader * stride < window.kernel[kAxis] * dilation; --reader) {
        const int64_t offset = at - reader * stride;
        if (offset % dilation != 0) continue;
        sum += SumOverReaders<kAxis + 1>(input, term, position * output[kAxis] + reader,
                                         tap * window.kernel[kAxis] + offset / dilation);
      }
      return sum;
    }
  }

  Window window;
  Dims output;
  int64_t taps;
};

// An item is one value of y. A choice is the tap that held the maximum; an average has none.
struct PoolKernel {
  LOCKSTEP_HOST_DEVICE void operator()(int64_t i) const {
    float result = 0;
    int32_t choice = -1;
    for (int64_t tap = 0; tap < slide.taps; ++tap) {
      const int64_t input = slide.InputOf(i / channels, tap);
      if (input < 0) continue;
      const float value = x[input * channels + i % channels];
      if (choices == nullptr) {
        result += value;
      } else if (choice < 0 || value > result || std::isnan(value)) {
        result = value;
        choice = static_cast<int32_t>(tap);
      }
    }
    y.Set(i, choices == nullptr ? result / static_cast<float>(slide.taps) : result);
    if (choices != nullptr) choices[i] = choice;
  }

  Slide slide;
  int64_t channels;
  Numbers x;
  Numbers y;
  int32_t* choices;
};

// An item is one value of dx.
struct PoolBackwardKernel {
  LOCKSTEP_HOST_DEVICE void operator()(int64_t i) const {
    const float sum = slide.SumOverReaders(i / channels, [&](int64_t position, int64_t tap) {
      const int64_t at = position * channels + i % channels;
      return choices == nullptr ? dy[at] / static_cast<float>(slide.taps)
                                : (choices[at] == tap ? dy[at] : 0);
    });
    dx.Set(i, sum);
  }

  Slide slide;
  int64_t channels;
  const int32_t* choices;
  Numbers dy;
  Numbers dx;
};

// Writes what the output's positions from `first` on read: `patches` is [positions, channels,
// taps]. An item is one value of it.
struct UnfoldKernel {
  LOCKSTEP_HOST_DEVICE void operator()(int64_t i) const {
    const int64_t input = slide.InputOf(first + i / slide.taps / channels, i % slide.taps);
    patches[i] = input < 0 ? 0 : x[input * channels + i / slide.taps % channels];
  }

  Slide slide;
  int64_t channels, first;
  const float* x;
  float* patches;
};

// The transpose of UnfoldKernel: it adds the patches of the output's positions from `first` up to
// `end` to dx. An item is one value of dx, from the input's position `first_input` on.
struct FoldKernel {
  LOCKSTEP_HOST_DEVICE void operator()(int64_t i) const {
    dx[first_input * channels + i] +=
        slide.SumOverReaders(first_input + i / channels, [&](int64_t position, int64_t tap) {
          return position < first || position >= end
                     ? 0
                     : patches[((position - first) * channels + i % channels) * slide.taps + tap];
        });
  }

  Slide slide;
  int64_t channels, first, end, first_input;
  const float* patches;
  float* dx;
};

}  // namespace lockstep::cuda
