#include "kernels/cpu/unfolded_weights.h"

#include <algorithm>

#include "kernels/cpu/correlation.h"
#include "kernels/cpu/panel.h"
#include "kernels/cpu/parts.h"

namespace lockstep {
namespace {

// Writes the window of an output's position as [taps, channels].
void Unfold(const ConvSpec& spec, const Dims& output, int64_t position, const float* x, float* to) {
  const Window& window = spec.window;
  const int64_t sample = position / output[2] / output[1];
  const int64_t top = position / output[2] % output[1] * window.stride[1] - window.padding[1];
  const int64_t left = position % output[2] * window.stride[2] - window.padding[2];
  for (int64_t h = top; h < top + window.kernel[1]; ++h) {
    for (int64_t w = left; w < left + window.kernel[2]; ++w) {
      to = h < 0 || h >= window.input[1] || w < 0 || w >= window.input[2]
               ? std::fill_n(to, spec.in_channels, 0.0F)
               : std::copy_n(
                     x + ((sample * window.input[1] + h) * window.input[2] + w) * spec.in_channels,
                     spec.in_channels, to);
    }
  }
}

}  // namespace

// With AVX-512, oneDNN's own is near the processor's limit.
bool SuitsUnfolding(const ConvSpec& spec) {
  constexpr int64_t kFewestChannels = 32;
  return Correlation::Describes(spec) && spec.window.is_flat() && VectorLanes() <= 8 &&
         std::min(spec.in_channels, spec.out_channels) >= kFewestChannels;
}

void UnfoldedBackwardWeights(const ConvSpec& spec, DevicePtr x, DevicePtr dy, DevicePtr dweights,
                             OneDnn& onednn, Scratch& scratch) {
  constexpr int64_t kBlockRows = 512;
  const Dims output = spec.window.output();
  const int64_t positions = spec.batch * Volume(output);
  const int64_t taps = Volume(spec.window.kernel);
  const int64_t width = taps * spec.in_channels;
  if (spec.window == Window{.input = output}) {
    onednn.Multiply('T', 'N', spec.out_channels, width, positions, dy, x, 0, dweights);
    return;
  }
  const int64_t blocks = CeilDiv(positions, kBlockRows);
  const int64_t block_values = CeilDiv(positions, blocks) * width;
  const DevicePtr windows(scratch.Floats(block_values));
  for (int64_t block = 0; block < blocks; ++block) {
    const Range rows = EvenPart(positions, blocks, block);
    InParts(rows.size(), width, [&](Range some) {
      for (int64_t row = some.begin; row < some.end; ++row)
        Unfold(spec, output, rows.begin + row, x.as(), windows.as() + row * width);
    });
    onednn.Multiply('T', 'N', spec.out_channels, width, rows.size(),
                    dy + rows.begin * spec.out_channels, windows, block > 0 ? 1 : 0, dweights);
  }
  if (taps == 1) return;
  InParts(spec.out_channels, width, [&](Range some) {
    std::vector<float> by_tap(width);
    for (int64_t out = some.begin; out < some.end; ++out) {
      float* row = dweights.as() + out * width;
      std::copy_n(row, width, by_tap.begin());
      for (int64_t in = 0; in < spec.in_channels; ++in) {
        for (int64_t tap = 0; tap < taps; ++tap) *row++ = by_tap[tap * spec.in_channels + in];
      }
    }
  });
}

}  // namespace lockstep
