#include "data/image_dataset.h"

#include <algorithm>

#include "absl/strings/numbers.h"
#include "base/text.h"
#include "data/augment.h"
#include "data/class_list.h"
#include "data/image.h"

namespace lockstep {
namespace {

constexpr std::string_view kSkipHint =
    "; replace it, or give --skip_damaged, which leaves it out (in training, of a new run)";

class ImageDataset : public Dataset {
 public:
  ImageDataset(std::unique_ptr<ImageSource> source, Augmenter augmenter)
      : source_(std::move(source)), augmenter_(std::move(augmenter)) {
    notes = source_->notes;
    std::ranges::copy(augmenter_.Warnings(/*from_bytes=*/true), std::back_inserter(notes));
  }

  int64_t size() const override { return source_->size(); }

  std::vector<Field> fields() const override {
    std::vector<Field> fields = {{std::string(kDataField), augmenter_.shape()}};
    if (augmenter_.keeps_bytes()) fields[0].byte_scaling = augmenter_.scaling();
    if (source_->label_width > 0)
      fields.push_back(
          {std::string(kLabelField), WithoutOnes({source_->label_width}), source_->classes});
    return fields;
  }

  absl::Status Read(int64_t sample, int field, Random random,
                    std::span<float> values) const override {
    if (field > 0) return ReadLabel(sample, values);
    ASSIGN_OR_RETURN(const std::string file, source_->ReadEncoded(sample));
    return NameDamage(sample, StartsLikeJpeg(file) ? augmenter_.ApplyToJpeg(file, random, values)
                                                   : DecodeWhole(file, random, values));
  }

  absl::StatusOr<Form> ReadCompact(int64_t sample, int /*field*/, Random random,
                                   std::span<uint8_t> bytes,
                                   std::span<float> values) const override {
    ASSIGN_OR_RETURN(const std::string file, source_->ReadEncoded(sample));
    const bool is_jpeg = StartsLikeJpeg(file);
    RETURN_IF_ERROR(NameDamage(sample, is_jpeg ? augmenter_.ApplyToJpeg(file, random, bytes)
                                               : DecodeWhole(file, random, values)));
    return is_jpeg ? Form::kBytes : Form::kFloats;
  }

  absl::Status ReadForFingerprint(int64_t sample, int field,
                                  std::span<float> values) const override {
    if (field > 0) return ReadLabel(sample, values);
    ASSIGN_OR_RETURN(const std::string file, source_->ReadEncoded(sample));
    return NameDamage(sample, DecodeWhole(file, Random(), values, /*keeps_depth=*/false));
  }

  absl::Status ReadExact(int64_t sample, int field, std::span<double> values) const override {
    return field > 0 ? ReadLabel(sample, values)
                     : BadInput("the model takes `data` as ids, but it holds images");
  }

  std::string Locate(int64_t sample) const override { return source_->Locate(sample); }
  std::string NameOf(int64_t sample) const override { return source_->NameOf(sample); }

 private:
  // Decodes all pixels, and resamples them in float.
  absl::Status DecodeWhole(std::string_view file, Random random, std::span<float> values,
                           bool keeps_depth = true) const {
    ASSIGN_OR_RETURN(const Image image,
                     DecodeImage(file, static_cast<int>(augmenter_.shape()[0]), keeps_depth));
    const auto apply = [&]<typename Pixel>(const std::vector<Pixel>& pixels) {
      augmenter_.Apply<Pixel>({pixels.data(), image.channels, image.height, image.width, 1,
                               image.width * image.channels, image.channels},
                              random, values);
    };
    image.deep_pixels.empty() ? apply(image.pixels) : apply(image.deep_pixels);
    return absl::OkStatus();
  }

  absl::Status NameDamage(int64_t sample, const absl::Status& decoded) const {
    return decoded.ok() ? decoded : BadInput(Locate(sample), ": ", decoded.message(), kSkipHint);
  }

  template <typename T>
  absl::Status ReadLabel(int64_t sample, std::span<T> values) const {
    std::copy_n(&source_->labels[sample * source_->label_width], values.size(), values.begin());
    return absl::OkStatus();
  }

  const std::unique_ptr<ImageSource> source_;
  const Augmenter augmenter_;
};

}  // namespace

ClassNumbers::ClassNumbers(const DataRequest& request, const std::vector<std::string>& own,
                           std::vector<std::string>& notes)
    : path_(request.path), classes_(request.classes.empty() ? own : request.classes) {
  for (int label = 0; label < std::ssize(classes_); ++label) numbers_[classes_[label]] = label;
  if (!request.has_numbered_labels || !request.Wants(kLabelField) || own.empty()) return;
  std::map<std::string, int> by_value;
  for (const std::string& name : own) {
    if (absl::SimpleAtoi(name, &by_value[name])) continue;
    notes.push_back(OrderWarning(path_, own));
    return;
  }
  const auto [differing, by_order] = std::ranges::mismatch(by_value, numbers_);
  if (differing != by_value.end()) {
    // MXNet's im2rec numbers such folders in sorted order, too.
    const std::string& trained = request.job.data_train();
    const bool goes_by_order = trained.ends_with(".rec") && !IsClassList(ClassListPathOf(trained));
    notes.push_back(absl::StrCat("warning: the class ", Quoted(differing->first), " of ", path_,
                                 " is taken for the label ",
                                 goes_by_order ? by_order->second : differing->second,
                                 goes_by_order ? " by its place in sorted order, and not for "
                                               : " by its name, and not for ",
                                 goes_by_order ? differing->second : by_order->second));
    if (goes_by_order) return;
  }
  numbers_ = std::move(by_value);
  classes_.clear();
}

absl::StatusOr<int> ClassNumbers::Of(const std::string& name) const {
  if (const auto known = numbers_.find(name); known != numbers_.end()) return known->second;
  return BadInput(path_, " has the class ", Quoted(name), ", which the training data lacks",
                  Suggestion(name, classes_));
}

absl::Status DamageLog::CheckImage(std::string_view bytes) const {
  return skips_ ? DecodeImage(bytes, 1).status() : CheckImageSignature(bytes);
}

absl::Status DamageLog::Report(const absl::Status& damage) {
  if (!skips_) return BadInput(damage.message(), kSkipHint);
  if (count_++ == 0) first_ = damage.message();
  return absl::OkStatus();
}

void DamageLog::AddNote(std::vector<std::string>& notes) const {
  if (count_ > 0)
    notes.push_back(absl::StrCat("Skipped ", Count(count_, "damaged record"), " in ", path_,
                                 "; the first: ", first_));
}

absl::StatusOr<std::unique_ptr<Dataset>> MakeImageDataset(const DataRequest& request,
                                                          std::unique_ptr<ImageSource> source) {
  Shape shape(request.job.image_shape().begin(), request.job.image_shape().end());
  if (shape.empty()) shape = request.usual_shape;
  if (shape.size() != 3 || (shape[0] != 1 && shape[0] != 3) || std::min(shape[1], shape[2]) < 1) {
    return BadInput(request.path,
                    " holds images, so it needs --image_shape=C,H,W with 1 or 3 channels, not ",
                    ShapeText(shape));
  }
  const bool to_unit = request.job.rgb_mean().empty() && request.job.rgb_std().empty();
  source->notes.push_back(absl::StrCat("Images are resized and cropped to ", ShapeText(shape),
                                       to_unit ? ", with pixels scaled to 0..1" : ""));
  ASSIGN_OR_RETURN(Augmenter augmenter,
                   Augmenter::Make(request, std::move(shape), /*from_bytes=*/true));
  return std::make_unique<ImageDataset>(std::move(source), std::move(augmenter));
}

}  // namespace lockstep
