#include "data/resample.h"

#include <algorithm>
#include <cmath>
#include <vector>

namespace lockstep {
namespace {

// For each position of the result along one axis: the source pixels that it mixes, and their
// weights.
struct Filter {
  Filter(int64_t source_size, double start, double extent, int64_t size) {
    const double step = extent / static_cast<double>(size);
    const double radius = std::max(1.0, step);
    for (int64_t i = 0; i < size; ++i) {
      const double centre = start + (static_cast<double>(i) + 0.5) * step;
      Range range;
      if (centre >= 0 && centre < static_cast<double>(source_size)) {
        range = {std::max<int64_t>(0, std::llround(centre - radius)),
                 std::min<int64_t>(source_size, std::llround(centre + radius))};
      }
      const auto weight = [&](int64_t at) {
        return std::max(0.0, 1 - std::abs(static_cast<double>(at) + 0.5 - centre) / radius);
      };
      double total = 0;
      for (int64_t at = range.begin; at < range.end; ++at) total += weight(at);
      first_weights.push_back(std::ssize(weights) - range.begin);
      for (int64_t at = range.begin; at < range.end; ++at)
        weights.push_back(static_cast<float>(weight(at) / total));
      taps.push_back(range);
    }
  }

  float Weight(int64_t position, int64_t source) const {
    return weights[first_weights[position] + source];
  }

  std::vector<Range> taps;
  std::vector<int64_t> first_weights;
  std::vector<float> weights;
};

}  // namespace

// Rows are mixed first, since that runs along memory and vectorises.
template <typename Pixel>
void Resample(const ImageView<Pixel>& image, const Box& box, int64_t height, int64_t width,
              std::span<float> planes) {
  const Filter rows(image.height, box.top, box.height, height);
  const Filter columns(image.width, box.left, box.width, width);
  const int64_t row_values = image.width * image.column_stride;
  const int64_t together =
      image.channel_stride == 1 && image.column_stride == image.channels ? image.channels : 1;
  std::vector<float> line(row_values);
  for (int64_t y = 0; y < height; ++y) {
    for (int64_t first = 0; first < image.channels; first += together) {
      std::ranges::fill(line, 0.0F);
      for (int64_t row = rows.taps[y].begin; row < rows.taps[y].end; ++row) {
        const Pixel* __restrict source =
            image.pixels + first * image.channel_stride + row * image.row_stride;
        float* __restrict mixed = line.data();
        const float weight = rows.Weight(y, row);
        for (int64_t i = 0; i < row_values; ++i) mixed[i] += weight * source[i];
      }
      for (int64_t channel = 0; channel < together; ++channel) {
        for (int64_t x = 0; x < width; ++x) {
          float sum = 0;
          for (int64_t at = columns.taps[x].begin; at < columns.taps[x].end; ++at)
            sum += columns.Weight(x, at) * line[at * image.column_stride + channel];
          planes[((first + channel) * height + y) * width + x] = sum;
        }
      }
    }
  }
}

template void Resample(const ImageView<uint8_t>&, const Box&, int64_t, int64_t, std::span<float>);
template void Resample(const ImageView<float>&, const Box&, int64_t, int64_t, std::span<float>);

}  // namespace lockstep
