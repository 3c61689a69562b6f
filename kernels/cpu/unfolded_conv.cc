#include "kernels/cpu/unfolded_conv.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <numeric>

#include "kernels/cpu/panel.h"
#include "kernels/cpu/parts.h"

namespace lockstep {
namespace {

// Writes the window of an output's position as [taps, channels].
void Unfold(const ConvSpec& spec, const Dims& output, int64_t position, const float* x, float* to) {
  const Window& window = spec.window;
  const auto [depth, height, width] = window.input;
  const int64_t line = position / output[2];
  const int64_t plane = line / output[1];
  const int64_t sample = plane / output[0];
  const int64_t front = plane % output[0] * window.stride[0] - window.padding[0];
  const int64_t top = line % output[1] * window.stride[1] - window.padding[1];
  const int64_t left = position % output[2] * window.stride[2] - window.padding[2];
  for (int64_t d = front; d < front + window.kernel[0]; ++d) {
    for (int64_t h = top; h < top + window.kernel[1]; ++h) {
      const bool is_inside = d >= 0 && d < depth && h >= 0 && h < height;
      const int64_t first = ((sample * depth + d) * height + h) * width;
      for (int64_t w = left; w < left + window.kernel[2]; ++w) {
        to = is_inside && w >= 0 && w < width
                 ? std::copy_n(x + (first + w) * spec.in_channels, spec.in_channels, to)
                 : std::fill_n(to, spec.in_channels, 0.0F);
      }
    }
  }
}

// One output, from the weights as they lie.
float ConvAt(int64_t position, int64_t out, const Correlation& conv, const float* x,
             const float* weights) {
  const ConvSpec& spec = conv.spec;
  const int64_t taps = Volume(spec.window.kernel);
  std::vector<float> window(taps * spec.in_channels);
  Unfold(spec, spec.window.output(), position, x, window.data());
  std::vector<float> sums(taps);
  const int64_t direction = conv.is_flipped ? -1 : 1;
  for (int64_t in = 0; in < spec.in_channels; ++in) {
    const float* first = weights + conv.WeightAt(out, in, 0);
    for (int64_t tap = 0; tap < taps; ++tap)
      sums[tap] += first[direction * tap] * window[tap * spec.in_channels + in];
  }
  return std::accumulate(sums.begin(), sums.end(), 0.0F);
}

// Many positions, for at most a panel of channels.
void PanelAt(std::span<const int64_t> positions, Range outs, const Correlation& conv,
             const float* x, const float* weights, const float* bias, float* y) {
  constexpr int64_t kBlockRows = 12;
  const ConvSpec& spec = conv.spec;
  const Dims output = spec.window.output();
  const int64_t steps = Volume(spec.window.kernel) * spec.in_channels;
  const int64_t width = RoundUp(outs.size(), VectorLanes());
  std::vector<float> packed(steps * width);
  conv.Pack(weights, outs, width, packed.data());
  const std::vector<float> zeros(steps);
  std::vector<float> shifts(width);
  if (bias != nullptr) std::copy_n(bias + outs.begin, outs.size(), shifts.begin());
  InParts(std::ssize(positions), steps, [&](Range some) {
    std::vector<float> windows(kBlockRows * steps);
    std::vector<float> sums(kBlockRows * width);
    std::array<float*, kBlockRows> targets{};
    for (int64_t next = some.begin; next < some.end;) {
      int64_t rows = 0;
      for (; next < some.end && rows < kBlockRows; ++next) {
        targets[rows] = y + positions[next] * spec.out_channels + outs.begin;
        Unfold(spec, output, positions[next], x, &windows[rows * steps]);
        // With sparse gradients, most windows here are empty. Weights that are not finite
        // show in all others.
        if (std::memcmp(&windows[rows * steps], zeros.data(), steps * sizeof(float)) != 0) {
          ++rows;
        } else {
          std::copy_n(shifts.begin(), outs.size(), targets[rows]);
        }
      }
      Multiply({.rows = rows,
                .columns = outs.size(),
                .steps = steps,
                .a = windows.data(),
                .a_step = 1,
                .a_row = steps,
                .b = packed.data(),
                .b_step = width,
                .c = sums.data(),
                .c_row = width,
                .addend = shifts.data()});
      for (int64_t row = 0; row < rows; ++row)
        std::copy_n(&sums[row * width], outs.size(), targets[row]);
    }
  });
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

void UnfoldedConvAt(const OutputMarks& marks, const Correlation& conv, const float* x,
                    const float* weights, const float* bias, float* y) {
  for (int64_t panel = 0; panel < marks.num_panels(); ++panel) {
    const Range outs = marks.ChannelsOf(panel);
    const std::span<const uint32_t> words = marks.WordsOf(panel);
    std::vector<int64_t> positions;
    int64_t count = 0;
    for (int64_t position = 0; position < std::ssize(words); ++position) {
      if (words[position] == 0) continue;
      positions.push_back(position);
      count += std::popcount(words[position]);
    }
    // Packing the weights costs about as much as one output of each channel.
    if (count > outs.size() + std::ssize(positions) / 4) {
      PanelAt(positions, outs, conv, x, weights, bias, y);
      continue;
    }
    for (const int64_t position : positions) {
      for (uint32_t left = words[position]; left != 0; left &= left - 1) {
        const int64_t out = outs.begin + std::countr_zero(left);
        y[position * conv.spec.out_channels + out] =
            ConvAt(position, out, conv, x, weights) + (bias == nullptr ? 0 : bias[out]);
      }
    }
  }
}

// Here the output's gradient is unfolded, and only where the channels are not all 0.
void UnfoldedBackwardWeightsOf(std::span<const int64_t> channels, const ConvSpec& spec, DevicePtr x,
                               DevicePtr dy, DevicePtr dweights, OneDnn& onednn, Scratch& scratch) {
  if (channels.empty()) return;
  constexpr int64_t kBlockRows = 128;
  const Correlation back = Correlation::BackwardData(spec);
  const int64_t taps = Volume(spec.window.kernel);
  const int64_t width = taps * spec.out_channels;
  const int64_t count = std::ssize(channels);
  const DevicePtr sums(scratch.Floats(count * width + kBlockRows * (width + count)));
  const DevicePtr windows = sums + count * width;
  const DevicePtr inputs = windows + kBlockRows * width;
  std::fill_n(sums.as(), count * width, 0.0F);
  const int64_t positions = spec.input_values() / spec.in_channels;
  for (int64_t position = 0; position < positions;) {
    int64_t rows = 0;
    for (; position < positions && rows < kBlockRows; ++position) {
      const std::span row(inputs.as() + rows * count, count);
      for (int64_t i = 0; i < count; ++i)
        row[i] = x.as()[position * spec.in_channels + channels[i]];
      if (std::ranges::count(row, 0.0F) < count)
        Unfold(back.spec, spec.window.input, position, dy.as(), windows.as() + rows++ * width);
    }
    if (rows > 0) onednn.Multiply('T', 'N', count, width, rows, inputs, windows, 1, sums);
  }
  const float* sum = sums.as();
  for (const int64_t in : channels) {
    for (int64_t tap = 0; tap < taps; ++tap) {
      for (int64_t out = 0; out < spec.out_channels; ++out)
        dweights.as()[back.WeightAt(in, out, tap)] = *sum++;
    }
  }
}

}  // namespace lockstep
