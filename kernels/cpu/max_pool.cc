#include <algorithm>
#include <span>
#include <vector>

#include "kernels/cpu/vector_kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/max_pool.cc"
#include <hwy/foreach_target.h>

#include "kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::HWY_NAMESPACE {
namespace {

// The places on an axis that an output's window covers.
HWY_INLINE Range Covered(const Window& window, int axis, int64_t output) {
  const int64_t first = output * window.stride[axis] - window.padding[axis];
  return {std::max<int64_t>(0, first), std::min(window.input[axis], first + window.kernel[axis])};
}

// `offsets` lead from `first` to the window's other places.
template <typename T>
HWY_INLINE void PoolWindow(int32_t first, std::span<const int32_t> offsets, int64_t channels,
                           const T* x, T* y, float* choices) {
  const hn::RebindToSigned<Floats> indices;
  for (int64_t c = 0; c < channels; c += kLanes) {
    Vector best = LoadFirst(x + first + c, channels - c);
    auto chosen = hn::Zero(indices);
    for (const int32_t offset : offsets) {
      const Vector value = LoadFirst(x + first + offset + c, channels - c);
      const auto wins = hn::Or(hn::Gt(value, best), hn::IsNaN(value));
      best = hn::IfThenElse(wins, value, best);
      chosen = hn::IfThenElse(hn::RebindMask(indices, wins), hn::Set(indices, offset), chosen);
    }
    StoreFirst(best, y + c, channels - c);
    StoreFirst(hn::BitCast(Floats(), hn::Add(chosen, hn::Iota(indices, first + c))), choices + c,
               channels - c);
  }
}

template <typename T>
void PoolRowsOf(const PoolSpec& spec, const PoolArrays& arrays, Range rows) {
  const Window window = spec.window;
  const Dims output = window.output();
  const int64_t channels = spec.channels;
  const auto place = [&](int64_t d, int64_t h, int64_t w) {
    return static_cast<int32_t>(((d * window.input[1] + h) * window.input[2] + w) * channels);
  };
  Dims box = kOnes;  // The one that `offsets` are for. Only the padding changes it.
  std::vector<int32_t> offsets;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const int64_t plane = row / output[1];
    const T* x = arrays.x.as<T>() + plane / output[0] * Volume(window.input) * channels;
    const Range deep = Covered(window, 0, plane % output[0]);
    const Range down = Covered(window, 1, row % output[1]);
    for (int64_t column = 0; column < output[2]; ++column) {
      const Range across = Covered(window, 2, column);
      if (deep.size() != box[0] || down.size() != box[1] || across.size() != box[2]) {
        box = {deep.size(), down.size(), across.size()};
        offsets.clear();
        for (int64_t i = 1; i < Volume(box); ++i)
          offsets.push_back(place(i / box[2] / box[1], i / box[2] % box[1], i % box[2]));
      }
      const int64_t at = (row * output[2] + column) * channels;
      PoolWindow(place(deep.begin, down.begin, across.begin), offsets, channels, x,
                 arrays.y.as<T>() + at, arrays.choices.as() + at);
    }
  }
}

}  // namespace

void MaxPoolRows(const PoolSpec& spec, const PoolArrays& arrays, Range rows) {
  arrays.x.is_bfloat16() ? PoolRowsOf<Bfloat16>(spec, arrays, rows)
                         : PoolRowsOf<float>(spec, arrays, rows);
}

}  // namespace lockstep::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep {

HWY_EXPORT(MaxPoolRows);

void VectorMaxPool(const PoolSpec& spec, const PoolArrays& arrays, Range rows) {
  HWY_DYNAMIC_DISPATCH(MaxPoolRows)(spec, arrays, rows);
}

}  // namespace lockstep
#endif
