// BatchNorm with its addend and ReLU: two passes over the values forward, and two backward.

#include <algorithm>
#include <cmath>
#include <vector>

#include "kernels/cpu/parts.h"
#include "kernels/cpu/vector_kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/batch_norm.cc"
#include <hwy/foreach_target.h>

#include "kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::HWY_NAMESPACE {
namespace {

// A value for each channel, in whole vectors.
class Channels {
 public:
  explicit Channels(int64_t count) : values_(RoundUp(count, kLanes)) {}
  template <typename T>
  Channels(int64_t count, const T* values) : Channels(count) {
    std::copy_n(values, count, values_.begin());
  }
  float& operator[](int64_t channel) { return values_[channel]; }
  const float* data() const { return values_.data(); }
  void Clear() { std::ranges::fill(values_, 0.0F); }

 private:
  std::vector<float> values_;
};

// A vector's worth of one row.
struct Place {
  template <typename T>
  HWY_INLINE Vector In(const T* array) const {
    return LoadFirst(array + at, count);
  }
  HWY_INLINE Vector Of(const float* channels) const { return Load(channels + channel); }
  template <typename T>
  HWY_INLINE void Put(Vector values, T* array) const {
    StoreFirst(values, array + at, count);
  }

  int64_t at;
  int64_t channel;
  int64_t count;
};

template <typename Work>
HWY_INLINE void ForEachPlace(Range rows, int64_t channels, const Work work) {
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    int64_t c = 0;
    for (; c + kLanes <= channels; c += kLanes) work(Place{row * channels + c, c, kLanes});
    if (c < channels) work(Place{row * channels + c, c, channels - c});
  }
}

// Sums over this many rows are in float, and the sums of those in double.
constexpr int64_t kBlockRows = 64;

double InverseDeviation(const Normalization& norm, int64_t channel) {
  return 1 / std::sqrt(double{norm.variance.as()[channel]} + norm.epsilon);
}

// Takes x to y, before the addend and the ReLU.
struct Affine {
  explicit Affine(const Normalization& norm)
      : mean(norm.channels, norm.mean.as()),
        factor(norm.channels),
        shift(norm.channels, norm.shift.as()) {
    for (int64_t c = 0; c < norm.channels; ++c)
      factor[c] = static_cast<float>(norm.scale.as()[c] * InverseDeviation(norm, c));
  }

  Channels mean;
  Channels factor;
  Channels shift;
};

// Two sums for each channel.
using Totals = std::vector<std::array<double, 2>>;

// `add(rows, first, second, totals)` sums a block of rows, with two zeroed Channels to do it in.
template <typename Add>
Totals SumBlocks(const Normalization& norm, const Add& add) {
  const int parts = NumParts(norm.rows(), norm.channels);
  std::vector<Totals> totals(parts, Totals(norm.channels));
  ForEachPart(parts, norm.rows(), [&](int part, Range rows) HWY_ATTR {
    Channels first(norm.channels);
    Channels second(norm.channels);
    for (int64_t row = rows.begin; row < rows.end; row += kBlockRows) {
      add(Range{row, std::min(rows.end, row + kBlockRows)}, first, second, totals[part]);
      first.Clear();
      second.Clear();
    }
  });
  for (int part = 1; part < parts; ++part) {
    for (int64_t c = 0; c < norm.channels; ++c) {
      for (const int i : {0, 1}) totals[0][c][i] += totals[part][c][i];
    }
  }
  return totals[0];
}

HWY_INLINE void AddTo(float* sums, Place place, Vector terms) {
  Store(hn::Add(place.Of(sums), terms), sums + place.channel);
}

// A block's squares are taken around its own mean while it is in the cache, so that a mean far from
// 0 costs no digits. The totals are around the first row.
template <typename T>
void Measure(const Normalization& norm) {
  const T* x = norm.x.as<T>();
  const int64_t channels = norm.channels;
  const Channels origin(channels, x);
  const Totals totals =
      SumBlocks(norm, [&](Range rows, Channels& offsets, Channels& squares, Totals& sums) HWY_ATTR {
        const float* first = origin.data();
        float* offset = &offsets[0];
        float* square = &squares[0];
        ForEachPlace(rows, channels, [=](Place place) HWY_ATTR {
          AddTo(offset, place, hn::Sub(place.In(x), place.Of(first)));
        });
        const auto count = static_cast<float>(rows.size());
        for (int64_t c = 0; c < channels; c += kLanes)
          Store(hn::Div(Load(offset + c), All(count)), offset + c);
        ForEachPlace(rows, channels, [=](Place place) HWY_ATTR {
          const Vector centred = hn::Sub(hn::Sub(place.In(x), place.Of(first)), place.Of(offset));
          AddTo(square, place, hn::Mul(centred, centred));
        });
        for (int64_t c = 0; c < channels; ++c) {
          const double sum = double{count} * offset[c];
          sums[c][0] += sum;
          sums[c][1] += square[c] + sum * offset[c];
        }
      });
  const auto count = static_cast<double>(norm.rows());
  for (int64_t c = 0; c < channels; ++c) {
    const double offset = totals[c][0] / count;
    norm.mean.as()[c] = static_cast<float>(x[c] + offset);
    norm.variance.as()[c] =
        static_cast<float>(std::max(totals[c][1] / count - offset * offset, 0.0));
  }
}

template <typename T>
void Normalize(const Normalization& norm, bool training, T* y) {
  if (training) Measure<T>(norm);
  const Affine affine(norm);
  InParts(norm.rows(), norm.channels, [&](Range rows) HWY_ATTR {
    ForEachPlace(
        rows, norm.channels,
        [y, x = norm.x.as<T>(), addend = norm.addend.as<T>(), rectifies = norm.rectifies,
         mean = affine.mean.data(), factor = affine.factor.data(),
         shift = affine.shift.data()](Place place) HWY_ATTR {
          Vector value =
              hn::MulAdd(hn::Sub(place.In(x), place.Of(mean)), place.Of(factor), place.Of(shift));
          if (addend != nullptr) value = hn::Add(value, place.In(addend));
          place.Put(rectifies ? hn::IfThenZeroElse(hn::Le(value, All(0)), value) : value, y);
        });
  });
}

// The first pass leaves the gradient from before the ReLU in `daddend`, or else in `dx`.
template <typename T>
void NormalizeBackward(const Normalization& norm, const NormalizationGradients& gradients) {
  const Affine affine(norm);
  const T* x = norm.x.as<T>();
  const float* mean = affine.mean.data();
  const float* factor = affine.factor.data();
  T* dx = gradients.dx.as<T>();
  T* inner = gradients.daddend ? gradients.daddend.as<T>() : norm.rectifies ? dx : nullptr;
  const Totals totals =
      SumBlocks(norm, [&](Range rows, Channels& plain, Channels& weighted, Totals& sums) HWY_ATTR {
        ForEachPlace(rows, norm.channels,
                     [=, y = gradients.y.as<T>(), dy = gradients.dy.as<T>(),
                      rectifies = norm.rectifies, shift = affine.shift.data(), first = &plain[0],
                      second = &weighted[0]](Place place) HWY_ATTR {
                       const Vector centred = hn::Sub(place.In(x), place.Of(mean));
                       Vector gradient = place.In(dy);
                       if (rectifies) {
                         const Vector value =
                             y != nullptr ? place.In(y)
                                          : hn::MulAdd(centred, place.Of(factor), place.Of(shift));
                         gradient = hn::IfThenElseZero(hn::Gt(value, All(0)), gradient);
                       }
                       if (inner != nullptr) place.Put(gradient, inner);
                       AddTo(first, place, gradient);
                       AddTo(second, place, hn::Mul(gradient, centred));
                     });
        for (int64_t c = 0; c < norm.channels; ++c) {
          sums[c][0] += plain[c];
          sums[c][1] += weighted[c];
        }
      });
  Channels averages(norm.channels);
  Channels slopes(norm.channels);
  const auto count = static_cast<double>(norm.rows());
  for (int64_t c = 0; c < norm.channels; ++c) {
    const double inverse = InverseDeviation(norm, c);
    gradients.dshift.as()[c] = static_cast<float>(totals[c][0]);
    gradients.dscale.as()[c] = static_cast<float>(totals[c][1] * inverse);
    averages[c] = static_cast<float>(totals[c][0] / count);
    slopes[c] = static_cast<float>(totals[c][1] * inverse * inverse / count);
  }
  InParts(norm.rows(), norm.channels, [&](Range rows) HWY_ATTR {
    ForEachPlace(rows, norm.channels,
                 [=, from = inner != nullptr ? inner : gradients.dy.as<T>(),
                  average = averages.data(), slope = slopes.data()](Place place) HWY_ATTR {
                   const Vector rest =
                       hn::NegMulAdd(hn::Sub(place.In(x), place.Of(mean)), place.Of(slope),
                                     hn::Sub(place.In(from), place.Of(average)));
                   place.Put(hn::Mul(rest, place.Of(factor)), dx);
                 });
  });
}

}  // namespace

void NormalizeBatch(const Normalization& norm, bool training, DevicePtr y) {
  y.is_bfloat16() ? Normalize(norm, training, y.as<Bfloat16>()) : Normalize(norm, training, y.as());
}

void NormalizeBatchBackward(const Normalization& norm, const NormalizationGradients& gradients) {
  norm.x.is_bfloat16() ? NormalizeBackward<Bfloat16>(norm, gradients)
                       : NormalizeBackward<float>(norm, gradients);
}

}  // namespace lockstep::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep {

HWY_EXPORT(NormalizeBatch);
HWY_EXPORT(NormalizeBatchBackward);

void VectorBatchNorm(const Normalization& norm, bool training, DevicePtr y) {
  HWY_DYNAMIC_DISPATCH(NormalizeBatch)(norm, training, y);
}

void VectorBatchNormBackward(const Normalization& norm, const NormalizationGradients& gradients) {
  HWY_DYNAMIC_DISPATCH(NormalizeBatchBackward)(norm, gradients);
}

}  // namespace lockstep
#endif
