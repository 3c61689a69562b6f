#include "data/dataset.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "absl/crc/crc32c.h"
#include "absl/strings/ascii.h"
#include "base/file.h"
#include "base/text.h"
#include "data/array_dataset.h"
#include "data/csv.h"
#include "data/idx.h"
#include "data/image.h"
#include "data/image_dataset.h"
#include "data/image_folder.h"
#include "data/npy.h"
#include "data/npz.h"
#include "data/recordio.h"
#include "job/job.h"

namespace lockstep {
namespace {

enum class Format : uint8_t { kFolder, kImage, kRecordIo, kIdx, kNpy, kNpz, kCsv };

absl::StatusOr<Format> FormatOf(const std::string& path) {
  if (IsFolder(path)) return Format::kFolder;
  ASSIGN_OR_RETURN(const RandomAccessFile file, RandomAccessFile::Open(path));
  ASSIGN_OR_RETURN(const std::string start, file.Read(0, kImageSignatureBytes));
  const std::string extension =
      absl::AsciiStrToLower(std::filesystem::path(path).extension().string());
  if (start.starts_with(BytesOf(kRecordMagic)) || extension == ".rec") return Format::kRecordIo;
  if (CheckImageSignature(start).ok()) return Format::kImage;
  if (start.starts_with("\x93NUMPY")) return Format::kNpy;
  if (start.starts_with("PK") && extension != ".csv" && extension != ".xlsx" && extension != ".ods")
    return Format::kNpz;
  if (extension == ".csv" || extension == ".tsv" || extension == ".txt") return Format::kCsv;
  if (!UnreadImageFormat(start).empty()) return InContext(path, CheckImageSignature(start));
  if (start.starts_with("\x1f\x8b") || start.starts_with(std::string_view("\0\0", 2)))
    return Format::kIdx;
  if (start.empty()) return BadInput(path, " is empty");
  return BadInput(
      path,
      " is in no format that Lockstep reads: IDX, .npy, .npz, .rec, .csv or a folder of images");
}

// A flag that the format has no use for would be ignored, so it is refused.
absl::Status CheckFlagsApply(const DataRequest& request, Format format) {
  const auto refuse = [&](std::string_view flag, std::string_view formats) {
    return BadInput(flag, " is for ", formats, ", which ", request.path, " is not");
  };
  if (!request.label_path.empty() && format != Format::kIdx && format != Format::kNpy)
    return refuse("a label file", "an IDX or .npy file");
  if (!request.index_path.empty() && format != Format::kRecordIo)
    return refuse("an .idx", "a .rec file");
  if (!request.training) return absl::OkStatus();
  if (request.job.skip_damaged() && format != Format::kRecordIo && format != Format::kFolder) {
    return refuse("--skip_damaged", "a .rec file or a folder of images");
  }
  for (const char* flag :
       {"label_column", "classes", "feature_columns", "window", "csv_separator", "csv_decimal"}) {
    if (format != Format::kCsv && WasGiven(request.job, flag))
      return refuse(absl::StrCat("--", flag), "a CSV file");
  }
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<Dataset>> OpenFormat(const DataRequest& request, Format format) {
  if (format == Format::kFolder || format == Format::kImage || format == Format::kRecordIo) {
    ASSIGN_OR_RETURN(auto images, format == Format::kFolder  ? OpenImageFolder(request)
                                  : format == Format::kImage ? OpenImageFile(request)
                                                             : OpenRecordIo(request));
    ASSIGN_OR_RETURN(auto dataset, MakeImageDataset(request, std::move(images)));
    if (format == Format::kRecordIo) {
      ASSIGN_OR_RETURN(dataset->files.emplace_back(), FileWatch::Of(request.path));
    }
    return dataset;
  }
  ASSIGN_OR_RETURN(Arrays arrays, format == Format::kIdx   ? ReadIdx(request)
                                  : format == Format::kNpy ? ReadNpy(request)
                                  : format == Format::kNpz ? ReadNpz(request)
                                                           : ReadCsv(request));
  return MakeArrayDataset(request, std::move(arrays));
}

std::string_view HintOnLabels(const Dataset& dataset, int field, int64_t limit, double found) {
  if (found < 0) return "; a label that is not to count needs `ignore` in the model's loss";
  std::vector<double> values(NumValues(dataset.fields()[field].shape));
  for (int64_t sample = 0; sample < dataset.size(); ++sample) {
    if (!dataset.ReadExact(sample, field, values).ok() || std::ranges::min(values) < 1 ||
        std::ranges::max(values) > static_cast<double>(limit) || found != std::trunc(found))
      return "";
  }
  return "; these labels seem to count from 1, so subtract 1 from each, give the model one more "
         "class, or for a CSV list them in --classes";
}

}  // namespace

void PixelScaling::Apply(std::span<float> planes) const {
  const size_t positions = planes.size() / mean.size();
  for (size_t channel = 0; channel < mean.size(); ++channel) {
    const float shift = mean[channel];
    const float divisor = deviation[channel];
    for (float& value : planes.subspan(channel * positions, positions))
      value = (value - shift) / divisor;
  }
}

absl::StatusOr<Dataset::Form> Dataset::ReadCompact(int64_t sample, int field, Random random,
                                                   std::span<uint8_t> /*bytes*/,
                                                   std::span<float> values) const {
  RETURN_IF_ERROR(Read(sample, field, random, values));
  return Form::kFloats;
}

bool DataRequest::Wants(std::string_view name) const {
  return std::ranges::find(wanted, name, &Wanted::name) != wanted.end();
}

std::string OrderWarning(const std::string& path, const std::vector<std::string>& classes) {
  return absl::StrCat("warning: the classes of ", path,
                      " have names, but the model's labels are numbers, so ", Quoted(classes[0]),
                      " is taken for 0 and so on");
}

absl::StatusOr<std::unique_ptr<Dataset>> OpenDataset(const DataRequest& request) {
  ASSIGN_OR_RETURN(const Format format, FormatOf(request.path));
  RETURN_IF_ERROR(CheckFlagsApply(request, format));
  return OpenFormat(request, format);
}

absl::StatusOr<uint32_t> Fingerprint(const Dataset& dataset, bool any_order) {
  constexpr int64_t kSamples = 16;
  absl::crc32c_t checksum{0};
  const std::vector<Dataset::Field> fields = dataset.fields();
  for (int64_t i = 0; i < kSamples && dataset.size() > 0; ++i) {
    for (int field = 0; field < std::ssize(fields); ++field) {
      std::vector<float> values(NumValues(fields[field].shape));
      RETURN_IF_ERROR(
          dataset.ReadForFingerprint(i * (dataset.size() - 1) / (kSamples - 1), field, values));
      if (any_order) std::ranges::sort(values, {}, std::bit_cast<uint32_t, float>);
      checksum = absl::ExtendCrc32c(checksum, Bytes::Own(std::move(values)).view());
    }
  }
  return static_cast<uint32_t>(checksum);
}

absl::Status CheckIndices(const Dataset& dataset, int field, int64_t limit,
                          std::string_view meaning, std::optional<double> ignored) {
  const Dataset::Field info = dataset.fields()[field];
  std::vector<double> values(NumValues(info.shape));
  for (int64_t sample = 0; sample < dataset.size(); ++sample) {
    RETURN_IF_ERROR(dataset.ReadExact(sample, field, values));
    for (const double value : values) {
      if (value >= 0 && value < static_cast<double>(limit) && value == std::trunc(value)) continue;
      if (IsIgnored(value, ignored)) continue;
      return BadInput(dataset.Locate(sample), " has the ", info.name, " ", NumberText(value),
                      ", but the model has ", limit, " ", meaning,
                      ": expected a whole number from 0 to ", limit - 1,
                      info.name == kLabelField ? HintOnLabels(dataset, field, limit, value) : "");
    }
  }
  return absl::OkStatus();
}

}  // namespace lockstep
