// What the decoders and the resampler of bytes have in common.

#pragma once

#include <cstdint>
#include <memory>

#include "base/shape.h"

namespace lockstep {

inline constexpr int64_t kMaxImagePixels = 1 << 27;

// A rectangle of an image's pixels. A pixel has red in its lowest byte, then green, blue and a byte
// without meaning.
struct Patch {
  // Both take the whole image's coordinates.
  uint32_t* At(int64_t row, int64_t column) { return &pixels[Index(row, column)]; }
  const uint32_t* At(int64_t row, int64_t column) const { return &pixels[Index(row, column)]; }

  int64_t Index(int64_t row, int64_t column) const {
    return (row - rows.begin) * columns.size() + column - columns.begin;
  }

  Range rows;
  Range columns;
  std::unique_ptr<uint32_t[]>
      pixels;  // NOLINT(modernize-avoid-c-arrays): a vector would be zeroed.
};

// The grey of a colour, as in ITU-R BT.601.
template <typename Level>
constexpr Level Luma(Level red, Level green, Level blue) {
  return (299 * red + 587 * green + 114 * blue + (std::is_integral_v<Level> ? 500 : 0)) / 1000;
}

}  // namespace lockstep
