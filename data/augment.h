#pragma once

#include <vector>

#include "data/dataset.h"
#include "data/resample.h"

namespace lockstep {

// Whether any image flag but --image_shape is in use.
bool ChangesPixels(const proto::Job& job);

// Turns an image of any size into what the model sees: scaled, cropped and normalised, and for
// training also augmented as the flags ask.
class Augmenter {
 public:
  // `shape` is [channels, height, width]. `from_bytes` says that pixels go from 0 to 255.
  static absl::StatusOr<Augmenter> Make(const DataRequest& request, Shape shape, bool from_bytes);

  const Shape& shape() const { return shape_; }

  // The result depends on the image and on `random` alone. Pixel is uint8_t or float.
  template <typename Pixel>
  void Apply(const ImageView<Pixel>& image, Random random, std::span<float> planes) const;

 private:
  Box ChooseBox(double image_width, double image_height, Random random) const;
  void ShiftColours(Random random, std::span<float> planes) const;

  proto::Job job_;
  bool training_ = false;
  Shape shape_;
  std::vector<float> mean_;  // For each channel.
  std::vector<float> deviation_;
};

}  // namespace lockstep
