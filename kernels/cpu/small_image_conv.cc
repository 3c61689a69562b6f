#include "kernels/cpu/small_image_conv.h"

#include <algorithm>

#include "kernels/cpu/panel.h"
#include "kernels/cpu/parts.h"

namespace lockstep {
namespace {

constexpr int64_t kBlockSamples = 12;

// Along an axis, the taps of an output that meet the input, and the place that the first one meets.
struct Reach {
  Reach(const Window& window, int axis, int64_t output) {
    const int64_t start = output * window.stride[axis] - window.padding[axis];
    const int64_t first = std::max<int64_t>(0, -start);
    const int64_t end = std::min(window.kernel[axis], window.input[axis] - start);
    if (first >= end) return;
    first_tap = first;
    taps = end - first;
    place = start + first;
  }
  int64_t first_tap = 0;
  int64_t taps = 0;
  int64_t place = 0;
};

// `packed` is [taps, in channels, outs].
void ConvolvePanel(const ConvSpec& spec, Range samples, Range outs, const float* x,
                   const float* packed, const float* bias, float* y) {
  const Window& window = spec.window;
  const Dims output = window.output();
  const int64_t inputs = Volume(window.input) * spec.in_channels;
  const int64_t outputs = Volume(output) * spec.out_channels;
  const int64_t tap_values = spec.in_channels * outs.size();
  x += samples.begin * inputs;
  y += samples.begin * outputs + outs.begin;
  for (int64_t row = 0; row < output[1]; ++row) {
    const Reach down(window, 1, row);
    for (int64_t column = 0; column < output[2]; ++column) {
      const Reach across(window, 2, column);
      Multiply({.rows = samples.size(),
                .columns = outs.size(),
                .runs = down.taps,
                .steps = across.taps * spec.in_channels,
                .a = x + (down.place * window.input[2] + across.place) * spec.in_channels,
                .a_run = window.input[2] * spec.in_channels,
                .a_step = 1,
                .a_row = inputs,
                .b = packed + (down.first_tap * window.kernel[2] + across.first_tap) * tap_values,
                .b_run = window.kernel[2] * tap_values,
                .b_step = outs.size(),
                .c = y + (row * output[2] + column) * spec.out_channels,
                .c_row = outputs,
                .addend = bias == nullptr ? nullptr : bias + outs.begin});
    }
  }
}

}  // namespace

// It has not been timed with AVX-512.
bool SuitsSmallImageConv(const ConvSpec& spec) {
  constexpr int64_t kMostColumns = 16;
  constexpr int64_t kFewestChannels = 3;
  constexpr int64_t kMostWeights = 1 << 20;
  const Window& window = spec.window;
  return Correlation::Describes(spec) && window.is_flat() && Volume(window.kernel) > 1 &&
         VectorLanes() <= 8 && spec.out_channels % VectorLanes() == 0 &&
         window.output()[2] <= kMostColumns && spec.in_channels >= kFewestChannels &&
         spec.weight_values() <= kMostWeights &&
         spec.batch >= kBlockSamples * omp_get_max_threads();
}

void SmallImageConv(const Correlation& conv, const float* x, const float* weights,
                    const float* bias, float* y, Scratch& scratch, HeldWeights& held) {
  const ConvSpec& spec = conv.spec;
  const int64_t steps = Volume(spec.window.kernel) * spec.in_channels;
  const auto for_each_panel = [&](const auto& work) {
    const int64_t panel = kPanelVectors * VectorLanes();
    for (int64_t out = 0; out < spec.out_channels; out += panel)
      work(Range{out, std::min(out + panel, spec.out_channels)});
  };
  const auto pack = [&](void* to) {
    for_each_panel([&](Range outs) {
      conv.Pack(weights, outs, outs.size(), static_cast<float*>(to) + outs.begin * steps);
    });
  };
  const size_t bytes = spec.weight_values() * sizeof(float);
  void* packed = held.Find(weights, conv.Order("panels"), bytes, pack);
  if (packed == nullptr) {
    packed = scratch.Get(bytes);
    pack(packed);
  }
  InParts(spec.batch, spec.output_values() / spec.batch, [&](Range samples) {
    for (int64_t first = samples.begin; first < samples.end;) {
      const int64_t left = samples.end - first;
      const Range block = {first, first + (left < 2 * kBlockSamples ? left : kBlockSamples)};
      for_each_panel([&](Range outs) {
        ConvolvePanel(spec, block, outs, x, static_cast<const float*>(packed) + outs.begin * steps,
                      bias, y);
      });
      first = block.end;
    }
  });
}

}  // namespace lockstep
