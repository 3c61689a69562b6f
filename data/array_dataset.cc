#include "data/array_dataset.h"

#include <algorithm>
#include <optional>

#include "base/text.h"
#include "data/augment.h"

namespace lockstep {
namespace {

bool HoldsPixelBytes(const Array& array) {
  return array.type.kind == ElementType::kUnsigned && array.type.bytes == 1 &&
         array.shape.size() >= 2;
}

// [channels, height, width], or empty if the samples are no images.
Shape AsImage(Shape sample) {
  if (sample.size() == 2) sample.insert(sample.begin(), 1);
  return sample.size() == 3 ? sample : Shape();
}

class ArrayDataset : public Dataset {
 public:
  ArrayDataset(std::string path, Arrays arrays, std::optional<Augmenter> augmenter)
      : path_(std::move(path)),
        arrays_(arrays.by_name.begin(), arrays.by_name.end()),
        locate_(std::move(arrays.locate)),
        augmenter_(std::move(augmenter)) {
    notes = std::move(arrays.notes);
    files = std::move(arrays.files);
  }

  int64_t size() const override { return arrays_.empty() ? 0 : arrays_[0].second.samples(); }

  std::vector<Field> fields() const override {
    std::vector<Field> fields;
    for (const auto& [name, array] : arrays_) {
      const bool is_data = name == kDataField;
      fields.push_back(
          {name, is_data && augmenter_ ? augmenter_->shape() : array.sample_shape(), array.names});
      if (is_data && !augmenter_ && HoldsPixelBytes(array) &&
          array.strides[0] == NumValues(array.sample_shape()) && array.strides.back() == 1)
        fields.back().byte_scaling = PixelScaling();
    }
    return fields;
  }

  absl::Status Read(int64_t sample, int field, Random random,
                    std::span<float> values) const override {
    const auto& [name, array] = arrays_[field];
    if (augmenter_ && name == kDataField) {
      const Shape shape = AsImage(array.sample_shape());
      std::vector<float> pixels(NumValues(shape));
      array.Read<float>(sample, pixels);
      augmenter_->Apply(PlanarView(pixels, shape), random, values);
      return absl::OkStatus();
    }
    array.Read(sample, values);
    if (name == kDataField && HoldsPixelBytes(array)) {
      for (float& value : values) value /= 255;
    }
    return absl::OkStatus();
  }

  absl::Status ReadExact(int64_t sample, int field, std::span<double> values) const override {
    if (augmenter_ && arrays_[field].first == kDataField)
      return BadInput("the model takes `data` as ids, so image flags do not apply");
    arrays_[field].second.Read(sample, values);
    return absl::OkStatus();
  }

  absl::StatusOr<Form> ReadCompact(int64_t sample, int field, Random /*random*/,
                                   std::span<uint8_t> bytes,
                                   std::span<float> /*values*/) const override {
    std::memcpy(bytes.data(), arrays_[field].second.bytes.data() + sample * bytes.size(),
                bytes.size());
    return Form::kBytes;
  }

  std::string Locate(int64_t sample) const override {
    return locate_ ? locate_(sample) : absl::StrCat(path_, ": sample ", sample);
  }

 private:
  const std::string path_;
  const std::vector<std::pair<std::string, Array>> arrays_;
  const std::function<std::string(int64_t)> locate_;
  const std::optional<Augmenter> augmenter_;
};

// A flat row of the right length, such as a CSV's, takes --image_shape as its own.
void TakeShape(const Shape& shape, Array& array) {
  const Shape sample = array.sample_shape();
  const bool is_flat =
      sample.size() == 1 && CheckedNumValues(shape, Array::kMaxSampleValues) == sample[0];
  if (!is_flat) return;
  int64_t stride = array.strides[1] * sample[0];
  array.shape.resize(1);
  array.strides.resize(1);
  for (const int64_t size : shape) {
    array.shape.push_back(size);
    array.strides.push_back(stride /= size);
  }
}

absl::StatusOr<std::optional<Augmenter>> AugmenterFor(const DataRequest& request, Array& data) {
  const Shape asked(request.job.image_shape().begin(), request.job.image_shape().end());
  if (!asked.empty()) TakeShape(asked, data);
  const bool keeps_shape = asked.empty() || WithoutOnes(asked) == WithoutOnes(data.sample_shape());
  if (keeps_shape && !ChangesPixels(request.job)) return std::nullopt;
  const Shape image = AsImage(data.sample_shape());
  if (image.empty() || (!keeps_shape && (asked.size() != 3 || asked[0] != image[0]))) {
    return BadInput(
        request.path, ": the image flags expect samples of shape ",
        keeps_shape ? "[channels, height, width]" : ShapeText(asked) + " or another size",
        ", found ", ShapeText(data.sample_shape()));
  }
  ASSIGN_OR_RETURN(Augmenter augmenter,
                   Augmenter::Make(request, keeps_shape ? image : asked, HoldsPixelBytes(data)));
  return augmenter;
}

void WarnOfOrder(const DataRequest& request, Arrays& arrays) {
  const auto label = arrays.by_name.find(std::string(kLabelField));
  if (label == arrays.by_name.end()) return;
  const std::vector<std::string>& names = label->second.names;
  if (request.has_numbered_labels && !names.empty())
    arrays.notes.push_back(OrderWarning(request.path, names));
  for (size_t i = 0; names.empty() && i < request.classes.size(); ++i) {
    if (request.classes[i] == absl::StrCat(i)) continue;
    arrays.notes.push_back(absl::StrCat(
        "warning: the labels of ", request.path, " are numbers, but the classes have names, so ", i,
        " is taken for ", Quoted(request.classes[i]), " and so on"));
    return;
  }
}

}  // namespace

absl::StatusOr<std::unique_ptr<Dataset>> MakeArrayDataset(const DataRequest& request,
                                                          Arrays arrays) {
  for (const auto& [name, array] : arrays.by_name) {
    const auto& [first_name, first] = *arrays.by_name.begin();
    if (array.samples() == first.samples()) continue;
    return BadInput(request.path, ": ", first_name, " has ", Count(first.samples(), "sample"),
                    ", but ", name, " has ", array.samples(), " (its shape is ",
                    ShapeText(array.shape), "; the samples come first)");
  }
  WarnOfOrder(request, arrays);
  std::optional<Augmenter> augmenter;
  if (const auto data = arrays.by_name.find(std::string(kDataField));
      data != arrays.by_name.end() && data->second.samples() > 0) {
    ASSIGN_OR_RETURN(augmenter, AugmenterFor(request, data->second));
    if (augmenter)
      std::ranges::copy(augmenter->Warnings(HoldsPixelBytes(data->second)),
                        std::back_inserter(arrays.notes));
  }
  return std::make_unique<ArrayDataset>(request.path, std::move(arrays), std::move(augmenter));
}

}  // namespace lockstep
