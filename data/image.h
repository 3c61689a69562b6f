// JPEG, PNG, WebP and BMP, told apart by their content.

#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "base/shape.h"
#include "base/status.h"

namespace lockstep {

inline constexpr int64_t kMaxImageFileBytes = 1 << 29;
inline constexpr int64_t kImageSignatureBytes = 18;

// Rows of RGB pixels, or of grey ones.
struct Image {
  // Fails if it would be empty or too large.
  static absl::StatusOr<Image> Blank(int64_t height, int64_t width, int64_t channels);

  int64_t height = 0;
  int64_t width = 0;
  int64_t channels = 0;
  std::vector<uint8_t> pixels;
  std::vector<float> deep_pixels;  // In their place, for 16 bits: from 0 to 255 too.
};

bool StartsLikeJpeg(std::string_view start);

// Such as "an AVIF", for the start of an image that Lockstep cannot decode; else empty.
std::string_view UnreadImageFormat(std::string_view start);

// An error that says what the bytes are instead, unless they start like an image that it can.
absl::Status CheckImageSignature(std::string_view start);

// Gives 1 or 3 `channels` from grey, colour, palette or CMYK pixels. Transparency is dropped, and
// an EXIF orientation is not applied. An image that is cut short or corrupt is an error. Unless
// it `keeps_depth`, a PNG of 16 bits is rounded to 8.
absl::StatusOr<Image> DecodeImage(std::string_view bytes, int channels, bool keeps_depth = false);

}  // namespace lockstep
