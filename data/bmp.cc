#include "data/bmp.h"

#include <array>
#include <bit>

#include "base/bytes.h"

namespace lockstep {
namespace {

// Places in the file.
enum : uint8_t {
  kPixelsOffset = 10,
  kHeaderSize = 14,
  kWidth = 18,
  kHeight = 22,
  kBits = 28,
  kCompression = 30,
  kMasks = 54
};
enum : uint8_t { kPlain = 0, kBitFields = 3 };

// Red, green and blue, each as the bits of a pixel that hold it.
using Masks = std::array<uint32_t, 3>;

uint8_t Level(uint32_t pixel, uint32_t mask) {
  if (mask == 0) return 0;
  const int shift = std::countr_zero(mask);
  return static_cast<uint8_t>(uint64_t{(pixel & mask) >> shift} * 255 / (mask >> shift));
}

// The leftmost pixel of a byte has its highest bits.
uint32_t PixelAt(const char* row, int64_t column, int bits) {
  uint32_t pixel = 0;
  std::memcpy(&pixel, row + column * bits / 8, CeilDiv(bits, 8));
  return bits >= 8 ? pixel : pixel >> (8 - bits - column * bits % 8) & ((1 << bits) - 1);
}

}  // namespace

// Two letters alone could begin a table.
bool StartsLikeBmp(std::string_view start) {
  constexpr uint32_t kLargestHeader = 124;
  return start.starts_with("BM") && start.size() >= kWidth &&
         LoadUnaligned<uint32_t>(&start[kHeaderSize]) <= kLargestHeader;
}

absl::StatusOr<Image> DecodeBmp(std::string_view bytes) {
  absl::Status truncated = BadInput("the BMP image cannot be decoded: it is truncated");
  if (bytes.size() < kMasks) return truncated;
  const auto word = [&](size_t at) { return LoadUnaligned<uint32_t>(&bytes[at]); };
  const int bits = LoadUnaligned<uint16_t>(&bytes[kBits]);
  const bool has_masks = word(kCompression) == kBitFields && bits >= 16;
  if (word(kHeaderSize) < kMasks - kHeaderSize || (word(kCompression) != kPlain && !has_masks) ||
      std::ranges::count(std::array{1, 4, 8, 16, 24, 32}, bits) == 0)
    return BadInput("the BMP image is compressed, or of OS/2's kind; save it as a PNG");
  const int64_t signed_height = static_cast<int32_t>(word(kHeight));
  const int64_t width = static_cast<int32_t>(word(kWidth));
  const int64_t row_bytes = RoundUp(width * bits, 32) / 8;
  const int64_t first_pixel = word(kPixelsOffset);
  if (!CheckedNumValues({{std::abs(signed_height), row_bytes}}, std::ssize(bytes) - first_pixel) ||
      (has_masks && bytes.size() < kMasks + sizeof(Masks)))
    return truncated;
  ASSIGN_OR_RETURN(Image image, Image::Blank(std::abs(signed_height), width, 3));
  const Masks masks = has_masks    ? LoadUnaligned<Masks>(&bytes[kMasks])
                      : bits == 16 ? Masks{0x7C00, 0x3E0, 0x1F}
                                   : Masks{0xFF0000, 0xFF00, 0xFF};
  uint8_t* to = image.pixels.data();
  for (int64_t y = 0; y < image.height; ++y) {
    const char* row =
        &bytes[first_pixel + (signed_height < 0 ? y : image.height - 1 - y) * row_bytes];
    for (int64_t x = 0; x < image.width; ++x) {
      uint32_t pixel = PixelAt(row, x, bits);
      if (bits <= 8) {
        const int64_t entry = int64_t{kHeaderSize} + word(kHeaderSize) + int64_t{4} * pixel;
        if (entry + 4 > first_pixel)
          return BadInput("the BMP image cannot be decoded: its palette lacks a colour");
        pixel = word(entry);
      }
      for (const uint32_t mask : masks) *to++ = Level(pixel, mask);
    }
  }
  return image;
}

}  // namespace lockstep
