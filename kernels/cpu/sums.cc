#include <algorithm>
#include <array>

#include "kernels/cpu/vector_kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/sums.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace lockstep::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

void AddValues(int64_t count, const float* a, const float* b, float* sum) {
  const hn::ScalableTag<float> d;
  const auto lanes = static_cast<int64_t>(hn::Lanes(d));
  int64_t i = 0;
  for (; i + lanes <= count; i += lanes)
    hn::StoreU(hn::Add(hn::LoadU(d, a + i), hn::LoadU(d, b + i)), d, sum + i);
  if (i < count)
    hn::StoreN(hn::Add(hn::LoadN(d, a + i, count - i), hn::LoadN(d, b + i, count - i)), d, sum + i,
               count - i);
}

// Adds blocks of rows first. A long running sum in float would lose its last terms.
void SumWideRows(int64_t rows, int64_t width, const float* from, float* sums) {
  constexpr int64_t kBlockRows = 64;
  const hn::ScalableTag<float> d;
  std::fill_n(sums, width, 0.0F);
  for (int64_t first = 0; first < rows; first += kBlockRows) {
    for (int64_t column = 0; column < width; column += hn::Lanes(d)) {
      const size_t count = width - column;
      auto sum = hn::Zero(d);
      for (int64_t row = first; row < std::min(rows, first + kBlockRows); ++row) {
        sum = hn::Add(sum, hn::LoadN(d, from + row * width + column, count));
      }
      hn::StoreN(hn::Add(sum, hn::LoadN(d, sums + column, count)), d, sums + column, count);
    }
  }
}

// Narrow rows are taken several at a time, so that they fill whole vectors.
void SumAnyRows(int64_t rows, int64_t width, const float* from, float* sums) {
  constexpr int64_t kLanes = 16;
  if (width >= kLanes) {
    SumWideRows(rows, width, from, sums);
    return;
  }
  std::array<float, kLanes * kLanes> wide;
  SumWideRows(rows / kLanes, kLanes * width, from, wide.data());
  const int64_t rest = rows % kLanes * width;
  AddValues(rest, wide.data(), from + rows * width - rest, wide.data());
  SumWideRows(kLanes, width, wide.data(), sums);
}

}  // namespace lockstep::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep {

HWY_EXPORT(AddValues);
HWY_EXPORT(SumAnyRows);

void VectorAdd(int64_t count, const float* a, const float* b, float* sum) {
  HWY_DYNAMIC_DISPATCH(AddValues)(count, a, b, sum);
}

void VectorSumRows(int64_t rows, int64_t width, const float* from, float* sums) {
  HWY_DYNAMIC_DISPATCH(SumAnyRows)(rows, width, from, sums);
}

}  // namespace lockstep
#endif
