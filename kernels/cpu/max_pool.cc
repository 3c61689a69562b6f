#include <algorithm>
#include <limits>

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

template <typename T>
HWY_INLINE void PoolWindow(const std::array<Range, 3>& box, const Dims& input, int64_t channels,
                           const T* x, T* y, float* choices) {
  const hn::RebindToSigned<Floats> indices;
  const auto place = [&](int64_t d, int64_t h, int64_t w) {
    return ((d * input[1] + h) * input[2] + w) * channels;
  };
  for (int64_t c = 0; c < channels; c += kLanes) {
    Vector best = All(-std::numeric_limits<float>::infinity());
    auto chosen =
        hn::Set(indices, static_cast<int32_t>(place(box[0].begin, box[1].begin, box[2].begin)));
    for (int64_t d = box[0].begin; d < box[0].end; ++d) {
      for (int64_t h = box[1].begin; h < box[1].end; ++h) {
        const int64_t end = place(d, h, box[2].end);
        for (int64_t at = place(d, h, box[2].begin); at < end; at += channels) {
          const Vector value = LoadFirst(x + at + c, channels - c);
          const auto wins = hn::Or(hn::Gt(value, best), hn::IsNaN(value));
          best = hn::IfThenElse(wins, value, best);
          chosen = hn::IfThenElse(hn::RebindMask(indices, wins),
                                  hn::Set(indices, static_cast<int32_t>(at)), chosen);
        }
      }
    }
    StoreFirst(best, y + c, channels - c);
    StoreFirst(hn::BitCast(Floats(), hn::Add(chosen, hn::Iota(indices, c))), choices + c,
               channels - c);
  }
}

template <typename T>
void PoolRowsOf(const PoolSpec& spec, const PoolArrays& arrays, Range rows) {
  const Window window = spec.window;
  const Dims output = window.output();
  const int64_t channels = spec.channels;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const int64_t plane = row / output[1];
    const T* x = arrays.x.as<T>() + plane / output[0] * Volume(window.input) * channels;
    std::array box = {Covered(window, 0, plane % output[0]), Covered(window, 1, row % output[1]),
                      Range()};
    for (int64_t column = 0; column < output[2]; ++column) {
      box[2] = Covered(window, 2, column);
      const int64_t at = (row * output[2] + column) * channels;
      PoolWindow(box, window.input, channels, x, arrays.y.as<T>() + at, arrays.choices.as() + at);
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
