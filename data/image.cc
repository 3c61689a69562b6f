#include "data/image.h"

#include <csetjmp>
#include <cstdio>
// clang-format off: each of these needs the ones before it.
#include <jpeglib.h>
#include <jerror.h>
// clang-format on
#include <png.h>

#include <array>
#include <cstring>

namespace lockstep {
namespace {

constexpr std::string_view kJpegSignature = "\xFF\xD8\xFF";
constexpr std::string_view kPngSignature = "\x89PNG";

// Both libraries leave by longjmp on an error. So all that must be destroyed lives in these
// classes, and the functions that call setjmp hold nothing.
class Decoder {
 public:
  absl::StatusOr<Image> Result(bool decoded, std::string_view format) && {
    if (decoded) return std::move(image_);
    return BadInput("the ", format, " image cannot be decoded: ", message_.data());
  }

 protected:
  bool Allocate(int64_t height, int64_t width, int64_t channels) {
    if (height * width > kMaxImagePixels) {
      std::snprintf(message_.data(), message_.size(), "%ld x %ld pixels are past the limit of %ld",
                    width, height, kMaxImagePixels);
      return false;
    }
    image_ = {height, width, channels, std::vector<uint8_t>(height * width * channels)};
    return true;
  }
  uint8_t* Row(int64_t row) { return &image_.pixels[row * image_.width * image_.channels]; }

  Image image_;
  std::array<char, JMSG_LENGTH_MAX> message_{};
  std::jmp_buf failed_{};
};

// NOLINTBEGIN(modernize-avoid-setjmp-longjmp): the libraries have no other way to fail.
class JpegDecoder : public Decoder {
 public:
  JpegDecoder(const JpegDecoder&) = delete;
  JpegDecoder() {
    jpeg_.err = jpeg_std_error(&errors_);
    jpeg_.client_data = this;
    errors_.error_exit = Fail;
    errors_.emit_message = Warn;
    progress_.progress_monitor = LimitScans;
  }
  ~JpegDecoder() { jpeg_destroy_decompress(&jpeg_); }

  bool Decode(std::string_view bytes) {
    if (setjmp(failed_) != 0) return false;
    jpeg_create_decompress(&jpeg_);
    jpeg_.progress = &progress_;
    jpeg_mem_src(&jpeg_, reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size());
    jpeg_read_header(&jpeg_, TRUE);
    jpeg_calc_output_dimensions(&jpeg_);
    if (!Allocate(jpeg_.output_height, jpeg_.output_width, jpeg_.output_components)) return false;
    jpeg_start_decompress(&jpeg_);
    while (jpeg_.output_scanline < jpeg_.output_height) {
      JSAMPROW row = Row(jpeg_.output_scanline);
      jpeg_read_scanlines(&jpeg_, &row, 1);
    }
    if (jpeg_.out_color_space == JCS_CMYK) CmykToRgb();
    return true;
  }

 private:
  static JpegDecoder& Self(j_common_ptr jpeg) {
    return *static_cast<JpegDecoder*>(jpeg->client_data);
  }

  static void Fail(j_common_ptr jpeg) {
    jpeg->err->format_message(jpeg, Self(jpeg).message_.data());
    std::longjmp(Self(jpeg).failed_, 1);
  }

  // The library only warns of lost pixels, and fills them with grey. Odd markers do no harm.
  static void Warn(j_common_ptr jpeg, int level) {
    const int code = jpeg->err->msg_code;
    if (level < 0 && (code == JWRN_JPEG_EOF || code == JWRN_HIT_MARKER ||
                      code == JWRN_HUFF_BAD_CODE || code == JWRN_MUST_RESYNC))
      Fail(jpeg);
  }

  // Each scan of a progressive file costs a pass over the whole image.
  static void LimitScans(j_common_ptr jpeg) {
    constexpr int kMaxScans = 500;
    if (Self(jpeg).jpeg_.input_scan_number <= kMaxScans) return;
    std::snprintf(Self(jpeg).message_.data(), JMSG_LENGTH_MAX, "it has more than %d scans",
                  kMaxScans);
    std::longjmp(Self(jpeg).failed_, 1);
  }

  // Adobe's programs store 255 for no ink, and mark the file.
  void CmykToRgb() {
    const int flip = jpeg_.saw_Adobe_marker != 0 ? 0 : 255;
    std::vector<uint8_t>& pixels = image_.pixels;
    for (size_t i = 0; i < pixels.size() / 4; ++i) {
      const int white = pixels[4 * i + 3] ^ flip;
      for (size_t c = 0; c < 3; ++c)
        pixels[3 * i + c] = ((pixels[4 * i + c] ^ flip) * white + 127) / 255;
    }
    pixels.resize(pixels.size() / 4 * 3);
    image_.channels = 3;
  }

  jpeg_decompress_struct jpeg_{};
  jpeg_error_mgr errors_{};
  jpeg_progress_mgr progress_{};
};

class PngDecoder : public Decoder {
 public:
  PngDecoder(const PngDecoder&) = delete;
  PngDecoder() = default;
  ~PngDecoder() { png_destroy_read_struct(&png_, &info_, nullptr); }

  bool Decode(std::string_view bytes) {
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
    png_set_scale_16(png_);
    png_set_strip_alpha(png_);
    const int passes = png_set_interlace_handling(png_);
    png_read_update_info(png_, info_);
    if (!Allocate(png_get_image_height(png_, info_), png_get_image_width(png_, info_),
                  png_get_channels(png_, info_)))
      return false;
    for (int64_t row = 0; row < passes * image_.height; ++row)
      png_read_row(png_, Row(row % image_.height), nullptr);
    return true;
  }

 private:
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

  png_structp png_ = nullptr;
  png_infop info_ = nullptr;
  std::string_view unread_;
};
// NOLINTEND(modernize-avoid-setjmp-longjmp)

template <typename FormatDecoder>
absl::StatusOr<Image> DecodeAs(std::string_view bytes, std::string_view format) {
  FormatDecoder decoder;
  const bool decoded = decoder.Decode(bytes);
  return std::move(decoder).Result(decoded, format);
}

// Grey is the luma of ITU-R BT.601.
Image WithChannels(const Image& image, int channels) {
  Image converted = {image.height, image.width, channels,
                     std::vector<uint8_t>(image.height * image.width * channels)};
  for (size_t i = 0; i < converted.pixels.size(); ++i) {
    converted.pixels[i] = channels == 3
                              ? image.pixels[i / 3]
                              : (299 * image.pixels[3 * i] + 587 * image.pixels[3 * i + 1] +
                                 114 * image.pixels[3 * i + 2] + 500) /
                                    1000;
  }
  return converted;
}

}  // namespace

absl::Status CheckImageSignature(std::string_view start) {
  if (start.starts_with(kJpegSignature) || start.starts_with(kPngSignature))
    return absl::OkStatus();
  const char* found = start.empty()               ? "nothing"
                      : start.starts_with("GIF8") ? "a GIF"
                      : start.starts_with("RIFF") ? "a WebP"
                      : start.starts_with("BM")   ? "a BMP"
                                                  : "other bytes";
  return BadInput("expected a JPEG or PNG image, found ", found);
}

absl::StatusOr<Image> DecodeImage(std::string_view bytes, int channels) {
  RETURN_IF_ERROR(CheckImageSignature(bytes));
  ASSIGN_OR_RETURN(Image image, bytes.starts_with(kJpegSignature)
                                    ? DecodeAs<JpegDecoder>(bytes, "JPEG")
                                    : DecodeAs<PngDecoder>(bytes, "PNG"));
  if (image.channels != 1 && image.channels != 3)
    return BadInput("the image has ", image.channels, " channels; expected grey, RGB or CMYK");
  if (image.channels == channels) return image;
  return WithChannels(image, channels);
}

}  // namespace lockstep
