#include <algorithm>
#include <array>

#include "kernels/cpu/vector_kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/sums.cc"
#include <hwy/foreach_target.h>

#include "kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::HWY_NAMESPACE {
namespace {

// Adds blocks of rows first. A long running sum in float would lose its last terms.
template <typename T>
void SumLongRows(int64_t rows, int64_t width, const T* from, float* sums) {
  constexpr int64_t kBlockRows = 64;
  std::fill_n(sums, width, 0.0F);
  for (int64_t first = 0; first < rows; first += kBlockRows) {
    for (int64_t column = 0; column < width; column += kLanes) {
      const int64_t count = width - column;
      Vector sum = All(0);
      for (int64_t row = first; row < std::min(rows, first + kBlockRows); ++row)
        sum = hn::Add(sum, LoadFirst(from + row * width + column, count));
      StoreFirst(hn::Add(sum, LoadFirst(sums + column, count)), sums + column, count);
    }
  }
}

// Short rows are taken several at a time, so that they fill whole vectors.
template <typename T>
void SumRowsOf(int64_t rows, int64_t width, const T* from, float* sums) {
  constexpr int64_t kTogether = 16;
  if (width >= kTogether) {
    SumLongRows(rows, width, from, sums);
    return;
  }
  std::array<float, kTogether * kTogether> joined;
  SumLongRows(rows / kTogether, kTogether * width, from, joined.data());
  const int64_t rest = rows % kTogether * width;
  for (int64_t i = 0; i < rest; ++i) joined[i] += from[rows * width - rest + i];
  SumLongRows(kTogether, width, joined.data(), sums);
}

}  // namespace

void SumAnyRows(int64_t rows, int64_t width, DevicePtr from, float* sums) {
  from.is_bfloat16() ? SumRowsOf(rows, width, from.as<Bfloat16>(), sums)
                     : SumRowsOf(rows, width, from.as(), sums);
}

}  // namespace lockstep::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep {

HWY_EXPORT(SumAnyRows);

void VectorSumRows(int64_t rows, int64_t width, DevicePtr from, float* sums) {
  HWY_DYNAMIC_DISPATCH(SumAnyRows)(rows, width, from, sums);
}

}  // namespace lockstep
#endif
