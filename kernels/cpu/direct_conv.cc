#include "kernels/cpu/direct_conv.h"

#include <algorithm>

#include "kernels/cpu/panel.h"
#include "kernels/cpu/parts.h"

namespace lockstep {
namespace {

// The part of a sample that the windows cover, with zeros for the padding.
class PaddedSample {
 public:
  explicit PaddedSample(const ConvSpec& spec)
      : window_(spec.window),
        channels_(spec.in_channels),
        rows_(Covered(1)),
        columns_(Covered(2)) {}

  int64_t row_values() const { return columns_ * channels_; }
  int64_t values() const { return rows_ * row_values(); }

  // It writes no padding, so `to` must start as zeros.
  void Copy(const float* x, int64_t sample, float* to) const {
    const auto [depth, height, width] = window_.input;
    const int64_t top = window_.padding[1];
    const int64_t left = window_.padding[2];
    const int64_t first = std::max<int64_t>(0, left);
    const int64_t count = std::min(columns_, left + width) - first;
    if (count <= 0) return;
    for (int64_t row = std::max<int64_t>(0, top); row < std::min(rows_, top + height); ++row) {
      std::copy_n(x + ((sample * height + row - top) * width + first - left) * channels_,
                  count * channels_, to + row * row_values() + first * channels_);
    }
  }

 private:
  int64_t Covered(int axis) const {
    return (window_.output()[axis] - 1) * window_.stride[axis] + window_.kernel[axis];
  }

  const Window window_;
  const int64_t channels_;
  const int64_t rows_;
  const int64_t columns_;
};

}  // namespace

bool SuitsDirectConv(const ConvSpec& spec) {
  constexpr int64_t kFewChannels = 8;
  return Correlation::Describes(spec) && spec.window.is_flat() &&
         std::min(spec.in_channels, spec.out_channels) < kFewChannels &&
         spec.batch >= omp_get_max_threads();
}

void DirectConv(const Correlation& conv, const float* x, const float* weights, const float* bias,
                float* y, Scratch& scratch, HeldWeights& held) {
  const ConvSpec& spec = conv.spec;
  const Window& window = spec.window;
  const Dims output = window.output();
  const PaddedSample padded(spec);
  const int64_t panel = kPanelVectors * VectorLanes();
  const int64_t width = RoundUp(spec.out_channels, VectorLanes());
  const int64_t steps = window.kernel[2] * spec.in_channels;
  const int64_t weight_values = window.kernel[1] * steps * width;
  const int64_t line_values = output[2] * spec.out_channels;
  // The line has room for the end of its last vector.
  const int64_t part_values = RoundUp(line_values + panel + padded.values(), kArrayAlignValues);
  const int parts = NumParts(spec.batch, output[1] * line_values);
  float* own = scratch.Floats(weight_values + width + parts * part_values);
  float* shifts = own + weight_values;
  std::fill_n(shifts, width, 0.0F);
  if (bias != nullptr) std::copy_n(bias, spec.out_channels, shifts);
  const auto pack = [&](void* to) {
    conv.Pack(weights, {0, spec.out_channels}, width, static_cast<float*>(to));
  };
  const auto* packed = static_cast<const float*>(
      held.Find(weights, conv.Order("direct"), weight_values * sizeof(float), pack));
  if (packed == nullptr) {
    pack(own);
    packed = own;
  }
  ForEachPart(parts, spec.batch, [&](int part, Range samples) {
    float* line = shifts + width + part * part_values;
    float* image = line + line_values + panel;
    std::fill_n(image, padded.values(), 0.0F);
    for (int64_t sample = samples.begin; sample < samples.end; ++sample) {
      padded.Copy(x, sample, image);
      for (int64_t row = 0; row < output[1]; ++row) {
        // The last panel goes first, since it spills into the next position's first channels.
        for (int64_t out = (spec.out_channels - 1) / panel * panel; out >= 0; out -= panel) {
          Multiply({.rows = output[2],
                    .columns = spec.out_channels - out,
                    .runs = window.kernel[1],
                    .steps = steps,
                    .a = image + row * window.stride[1] * padded.row_values(),
                    .a_run = padded.row_values(),
                    .a_step = 1,
                    .a_row = window.stride[2] * spec.in_channels,
                    .b = packed + out,
                    .b_run = steps * width,
                    .b_step = width,
                    .c = line + out,
                    .c_row = spec.out_channels,
                    .addend = shifts + out});
        }
        std::copy_n(line, line_values, y + (sample * output[1] + row) * line_values);
      }
    }
  });
}

}  // namespace lockstep
