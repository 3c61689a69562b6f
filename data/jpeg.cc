#include "data/jpeg.h"

#include <csetjmp>
#include <cstdio>
// clang-format off: each of these needs the ones before it.
#include <jpeglib.h>
#include <jerror.h>
// clang-format on

#include <algorithm>
#include <array>
#include <span>
#include <vector>

namespace lockstep {
namespace {

// Whether the coded pixels at the start of `scan` run up to the end-of-image marker. Among them,
// 0xFF is followed only by 0 or by the code of a restart marker.
bool RunsToEndMarker(std::string_view scan) {
  for (size_t at = scan.find('\xFF'); at != std::string_view::npos && at + 1 < scan.size();
       at = scan.find('\xFF', at + 1)) {
    const auto code = static_cast<uint8_t>(scan[at + 1]);
    if (code != 0 && (code & ~7) != JPEG_RST0) return code == JPEG_EOI;
  }
  return false;
}

// Adobe's programs store 255 for no ink, and mark the file.
void CmykToRgb(bool from_adobe, std::span<uint32_t> pixels) {
  for (uint32_t& pixel : pixels) {
    const uint32_t light = from_adobe ? pixel : ~pixel;
    pixel = 0;
    for (const int shift : {0, 8, 16})
      pixel |= ((light >> shift & 255) * (light >> 24) + 127) / 255 << shift;
  }
}

// The library leaves by longjmp on an error. So all that must be destroyed lives in this class, and
// the functions that it jumps out of hold nothing.
// NOLINTBEGIN(modernize-avoid-setjmp-longjmp): the library has no other way to fail.
class JpegDecoder {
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

  absl::StatusOr<JpegHeader> Open(std::string_view bytes) {
    if (setjmp(failed_) != 0) return Error(message_.data());
    jpeg_create_decompress(&jpeg_);
    jpeg_.progress = &progress_;
    jpeg_mem_src(&jpeg_, reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size());
    jpeg_read_header(&jpeg_, TRUE);
    if (int64_t{jpeg_.image_height} * jpeg_.image_width > kMaxImagePixels) {
      return Error(absl::StrCat(jpeg_.image_width, " x ", jpeg_.image_height,
                                " pixels are past the limit of ", kMaxImagePixels));
    }
    if (jpeg_.out_color_space == JCS_UNKNOWN)
      return BadInput("the image has ", jpeg_.num_components,
                      " channels; expected grey, RGB or CMYK");
    const auto [less, more] = std::minmax(jpeg_.max_h_samp_factor, jpeg_.max_v_samp_factor);
    return JpegHeader{jpeg_.image_height, jpeg_.image_width, MayBeLossless() ? 1 : DCTSIZE,
                      static_cast<int>(CeilDiv(more, less))};
  }

  // Once, after Open.
  absl::StatusOr<Patch> Decode(const JpegPart& part, int channels) {
    if (setjmp(failed_) != 0) return Error(message_.data());
    ReadPart(part, channels);
    return std::move(patch_);
  }

 private:
  static absl::Status Error(std::string_view reason) {
    return BadInput("the JPEG image cannot be decoded: ", reason);
  }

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

  // Once all scans are read. The library takes an end marker after any of them without a warning.
  void RequireAllScans() {
    for (int component = 0; component < jpeg_.num_components; ++component) {
      const auto lacks_bits = [](int lowest_known) { return lowest_known != 0; };
      if (jpeg_.progressive_mode != 0 ? std::ranges::none_of(jpeg_.coef_bits[component], lacks_bits)
                                      : jpeg_.comp_info[component].quant_table != nullptr)
        continue;
      std::snprintf(message_.data(), JMSG_LENGTH_MAX, "it is cut short after scan %d",
                    jpeg_.input_scan_number);
      std::longjmp(failed_, 1);
    }
  }

  // The library can neither scale nor crop a lossless image, and has no call that tells one. Its
  // scans name a predictor where others name their first coefficient, 0.
  bool MayBeLossless() const { return jpeg_.progressive_mode == 0 && jpeg_.Ss != 0; }

  void ReadPart(const JpegPart& part, int channels) {
    const bool only_whole = MayBeLossless();
    const bool is_complete = RunsToEndMarker(
        {reinterpret_cast<const char*>(jpeg_.src->next_input_byte), jpeg_.src->bytes_in_buffer});
    jpeg_.scale_num = 1;
    jpeg_.scale_denom = part.reduction;
    if (jpeg_.out_color_space == JCS_RGB) jpeg_.out_color_space = JCS_EXT_RGBX;
    jpeg_start_decompress(&jpeg_);
    if (!only_whole) RequireAllScans();
    patch_.rows = only_whole ? Range{0, jpeg_.output_height} : part.rows;
    patch_.columns = only_whole ? Range{0, jpeg_.output_width} : Crop(part.columns);
    // NOLINTNEXTLINE(modernize-avoid-c-arrays)
    patch_.pixels =
        std::make_unique_for_overwrite<uint32_t[]>(patch_.rows.size() * patch_.columns.size());
    spare_row_.resize(patch_.columns.size() * jpeg_.output_components);
    SkipTo(patch_.rows.begin);
    for (int64_t row = patch_.rows.begin; row < patch_.rows.end; ++row)
      ReadRow({patch_.At(row, patch_.columns.begin), jpeg_.output_width}, channels);
    // Only the library can tell whether pixels are lost. It would skip to the very end unread.
    if (!is_complete && jpeg_.output_scanline < jpeg_.output_height) {
      SkipTo(jpeg_.output_height - 1);
      ReadScanline(spare_row_.data());
    }
  }

  // Returns the columns that rows will have. Subsampled colour is interpolated between neighbours,
  // which the library lacks at the edges of a crop, so those are kept away from `columns`.
  Range Crop(Range columns) {
    constexpr int64_t kMargin = 4;
    auto left = static_cast<JDIMENSION>(std::max<int64_t>(0, columns.begin - kMargin));
    auto width = static_cast<JDIMENSION>(
        std::min<int64_t>(jpeg_.output_width, columns.end + kMargin) - left);
    jpeg_crop_scanline(&jpeg_, &left, &width);
    return {left, left + width};
  }

  void SkipTo(int64_t row) {
    if (row > jpeg_.output_scanline) jpeg_skip_scanlines(&jpeg_, row - jpeg_.output_scanline);
  }

  void ReadScanline(JSAMPROW to) { jpeg_read_scanlines(&jpeg_, &to, 1); }

  void ReadRow(std::span<uint32_t> pixels, int channels) {
    if (jpeg_.out_color_space == JCS_GRAYSCALE) {
      ReadScanline(spare_row_.data());
      std::ranges::transform(spare_row_, pixels.begin(),
                             [](uint32_t grey) { return grey * 0x010101; });
      return;
    }
    ReadScanline(reinterpret_cast<JSAMPROW>(pixels.data()));
    if (jpeg_.out_color_space == JCS_CMYK) CmykToRgb(jpeg_.saw_Adobe_marker != 0, pixels);
    if (channels == 3) return;
    for (uint32_t& pixel : pixels) pixel = Luma(pixel & 255, pixel >> 8 & 255, pixel >> 16 & 255);
  }

  jpeg_decompress_struct jpeg_{};
  jpeg_error_mgr errors_{};
  jpeg_progress_mgr progress_{};
  Patch patch_;
  std::vector<uint8_t> spare_row_;
  std::array<char, JMSG_LENGTH_MAX> message_{};
  std::jmp_buf failed_{};
};
// NOLINTEND(modernize-avoid-setjmp-longjmp)

}  // namespace

absl::StatusOr<JpegHeader> ReadJpegHeader(std::string_view bytes) {
  return JpegDecoder().Open(bytes);
}

absl::StatusOr<Patch> DecodeJpeg(std::string_view bytes, const JpegPart& part, int channels) {
  JpegDecoder decoder;
  RETURN_IF_ERROR(decoder.Open(bytes).status());
  return decoder.Decode(part, channels);
}

}  // namespace lockstep
