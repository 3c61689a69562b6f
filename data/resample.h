#pragma once

#include <cstdint>
#include <span>

#include "base/shape.h"

namespace lockstep {

template <typename Pixel>
struct ImageView {
  const Pixel* pixels;
  int64_t channels, height, width;
  int64_t channel_stride, row_stride, column_stride;
};

// `shape` is [channels, height, width].
inline ImageView<float> PlanarView(std::span<const float> pixels, const Shape& shape) {
  return {pixels.data(), shape[0], shape[1], shape[2], shape[1] * shape[2], shape[2], 1};
}

// A rectangle in an image's coordinates, where pixel (0, 0) covers 0 to 1. It may reach outside.
struct Box {
  double left, top, width, height;
};

// Resizes `box` to [channels, height, width] with a triangle filter, which is bilinear when it
// enlarges and averages when it shrinks. Outside the image is 0. Pixel is uint8_t or float.
template <typename Pixel>
void Resample(const ImageView<Pixel>& image, const Box& box, int64_t height, int64_t width,
              std::span<float> planes);

}  // namespace lockstep
