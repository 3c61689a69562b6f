#include "data/image.h"

#include <png.h>
#include <webp/decode.h>

#include <array>
#include <csetjmp>
#include <cstdio>
#include <cstring>

#include "data/bmp.h"
#include "data/jpeg.h"
#include "data/pixels.h"

namespace lockstep {
namespace {

constexpr std::string_view kJpegSignature = "\xFF\xD8\xFF";
constexpr std::string_view kPngSignature = "\x89PNG";

// The library leaves by longjmp on an error. So all that must be destroyed lives in this class, and
// the function that calls setjmp holds nothing.
// NOLINTBEGIN(modernize-avoid-setjmp-longjmp): the library has no other way to fail.
class PngDecoder {
 public:
  PngDecoder(const PngDecoder&) = delete;
  explicit PngDecoder(bool keeps_depth) : keeps_depth_(keeps_depth) {}
  ~PngDecoder() { png_destroy_read_struct(&png_, &info_, nullptr); }

  absl::StatusOr<Image> Decode(std::string_view bytes) {
    if (!Read(bytes)) return BadInput("the PNG image cannot be decoded: ", message_.data());
    if (value_bytes_ == 1) return std::move(image_);
    const std::vector<uint8_t> pairs = std::exchange(image_.pixels, {});
    for (size_t i = 0; i < pairs.size(); i += 2)
      image_.deep_pixels.push_back(static_cast<float>(pairs[i] << 8 | pairs[i + 1]) / 257);
    return std::move(image_);
  }

 private:
  bool Read(std::string_view bytes) {
    if (setjmp(failed_) != 0) return false;
    unread_ = bytes;
    png_ = png_create_read_struct(PNG_LIBPNG_VER_STRING, this, Fail,
                                  [](png_structp, png_const_charp) {});
    info_ = png_create_info_struct(png_);
    if (info_ == nullptr) return false;
    png_set_read_fn(png_, this, Supply);
    png_set_keep_unknown_chunks(png_, PNG_HANDLE_CHUNK_NEVER, nullptr, -1);  // All but the pixels.
    png_read_info(png_, info_);
    png_set_expand(png_);
    if (!keeps_depth_) png_set_scale_16(png_);
    png_set_strip_alpha(png_);
    const int passes = png_set_interlace_handling(png_);
    png_read_update_info(png_, info_);
    value_bytes_ = png_get_bit_depth(png_, info_) / 8;
    if (!Allocate(png_get_image_height(png_, info_), png_get_image_width(png_, info_),
                  png_get_channels(png_, info_)))
      return false;
    for (int64_t row = 0; row < passes * image_.height; ++row)
      png_read_row(png_, Row(row % image_.height), nullptr);
    return true;
  }

  bool Allocate(int64_t height, int64_t width, int64_t channels) {
    if (height * width > kMaxImagePixels) {
      std::snprintf(message_.data(), message_.size(), "%ld x %ld pixels are past the limit of %ld",
                    width, height, kMaxImagePixels);
      return false;
    }
    image_ = {height, width, channels,
              std::vector<uint8_t>(height * width * channels * value_bytes_)};
    return true;
  }
  uint8_t* Row(int64_t row) {
    return &image_.pixels[row * image_.width * image_.channels * value_bytes_];
  }

  static void Fail(png_structp png, png_const_charp message) {
    PngDecoder& self = *static_cast<PngDecoder*>(png_get_error_ptr(png));
    std::snprintf(self.message_.data(), self.message_.size(), "%s", message);
    std::longjmp(self.failed_, 1);
  }

  static void Supply(png_structp png, png_bytep to, size_t count) {
    std::string_view& unread = static_cast<PngDecoder*>(png_get_io_ptr(png))->unread_;
    if (count > unread.size()) png_error(png, "it is truncated");
    std::memcpy(to, unread.data(), count);
    unread.remove_prefix(count);
  }

  const bool keeps_depth_;
  int value_bytes_ = 1;
  png_structp png_ = nullptr;
  png_infop info_ = nullptr;
  std::string_view unread_;
  Image image_;
  std::array<char, 200> message_{};
  std::jmp_buf failed_{};
};
// NOLINTEND(modernize-avoid-setjmp-longjmp)

absl::StatusOr<Image> DecodeWholeJpeg(std::string_view bytes, int channels) {
  ASSIGN_OR_RETURN(const JpegHeader header, ReadJpegHeader(bytes));
  const JpegPart all = {.rows = {0, header.height}, .columns = {0, header.width}};
  ASSIGN_OR_RETURN(const Patch patch, DecodeJpeg(bytes, all, channels));
  const int64_t count = header.height * header.width;
  Image image = {header.height, header.width, channels, std::vector<uint8_t>(count * channels)};
  const uint32_t* from = patch.At(0, 0);
  uint8_t* to = image.pixels.data();
  for (int64_t i = 0; i < count; ++i) {
    for (int channel = 0; channel < channels; ++channel) *to++ = from[i] >> (8 * channel);
  }
  return image;
}

bool StartsLikeWebp(std::string_view start) {
  return start.starts_with("RIFF") && start.size() >= 8 && start.substr(8).starts_with("WEBP");
}

absl::StatusOr<Image> DecodeWebp(std::string_view bytes) {
  const auto* data = reinterpret_cast<const uint8_t*>(bytes.data());
  absl::Status damaged = BadInput("the WebP image cannot be decoded: it is truncated or corrupt");
  WebPBitstreamFeatures features{};
  if (WebPGetFeatures(data, bytes.size(), &features) != VP8_STATUS_OK) return damaged;
  if (features.has_animation != 0) return BadInput("the WebP image is an animation");
  ASSIGN_OR_RETURN(Image image, Image::Blank(features.height, features.width, 3));
  if (WebPDecodeRGBInto(data, bytes.size(), image.pixels.data(), image.pixels.size(),
                        3 * features.width) == nullptr)
    return damaged;
  return image;
}

// From grey to RGB, or the other way.
template <typename Pixel>
std::vector<Pixel> WithChannels(const std::vector<Pixel>& pixels, int channels) {
  std::vector<Pixel> converted(channels == 3 ? 3 * pixels.size() : pixels.size() / 3);
  for (size_t i = 0; i < converted.size(); ++i) {
    converted[i] =
        channels == 3 ? pixels[i / 3] : Luma(pixels[3 * i], pixels[3 * i + 1], pixels[3 * i + 2]);
  }
  return converted;
}

}  // namespace

bool StartsLikeJpeg(std::string_view start) { return start.starts_with(kJpegSignature); }

absl::StatusOr<Image> Image::Blank(int64_t height, int64_t width, int64_t channels) {
  if (CheckedNumValues({{height, width}}, kMaxImagePixels) <= 0)
    return BadInput("the image has ", width, " x ", height, " pixels, but must have from 1 to ",
                    kMaxImagePixels);
  return Image{height, width, channels, std::vector<uint8_t>(height * width * channels)};
}

std::string_view UnreadImageFormat(std::string_view start) {
  using std::string_view_literals::operator""sv;
  const std::string_view box = start.substr(std::min<size_t>(4, start.size()));
  if (box.starts_with("ftypavi")) return "an AVIF";
  if (box.starts_with("ftyphei") || box.starts_with("ftypmif1")) return "a HEIC";
  if (start.starts_with("II*\0"sv) || start.starts_with("MM\0*"sv)) return "a TIFF";
  return start.starts_with("GIF8") ? "a GIF" : "";
}

absl::Status CheckImageSignature(std::string_view start) {
  if (StartsLikeJpeg(start) || start.starts_with(kPngSignature) || StartsLikeWebp(start) ||
      StartsLikeBmp(start))
    return absl::OkStatus();
  const std::string_view other = UnreadImageFormat(start);
  return BadInput("expected a JPEG, PNG, WebP or BMP image, found ", start.empty()   ? "nothing"
                                                                     : other.empty() ? "other bytes"
                                                                                     : other);
}

absl::StatusOr<Image> DecodeImage(std::string_view bytes, int channels, bool keeps_depth) {
  RETURN_IF_ERROR(CheckImageSignature(bytes));
  if (StartsLikeJpeg(bytes)) return DecodeWholeJpeg(bytes, channels);
  ASSIGN_OR_RETURN(Image image, StartsLikeWebp(bytes)  ? DecodeWebp(bytes)
                                : StartsLikeBmp(bytes) ? DecodeBmp(bytes)
                                                       : PngDecoder(keeps_depth).Decode(bytes));
  if (image.channels != 1 && image.channels != 3)
    return BadInput("the image has ", image.channels, " channels; expected grey, RGB or CMYK");
  if (image.channels == channels) return image;
  return Image{image.height, image.width, channels, WithChannels(image.pixels, channels),
               WithChannels(image.deep_pixels, channels)};
}

}  // namespace lockstep
