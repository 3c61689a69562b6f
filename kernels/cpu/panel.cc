#include "kernels/cpu/panel.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/panel.cc"
#include <hwy/foreach_target.h>

#include "kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::HWY_NAMESPACE {
namespace {

template <int kRows, int kVectors>
HWY_INLINE void MultiplyRows(const PanelProduct& product, int64_t first) {
  std::array<std::array<Vector, kVectors>, kRows> sums;
#pragma GCC unroll 12
  for (int i = 0; i < kRows * kVectors; ++i) sums[i / kVectors][i % kVectors] = All(0);
  const int64_t a_row = product.a_row;
  for (int64_t run = 0; run < product.runs; ++run) {
    const float* a = product.a + run * product.a_run + first * a_row;
    const float* b = product.b + run * product.b_run;
#pragma GCC unroll 2
    for (int64_t step = 0; step < product.steps; ++step) {
      std::array<Vector, kVectors> factors;
#pragma GCC unroll 2
      for (int v = 0; v < kVectors; ++v) factors[v] = Load(b + v * kLanes);
#pragma GCC unroll 10
      for (int row = 0; row < kRows; ++row) {
        const Vector value = All(a[row * a_row]);
#pragma GCC unroll 2
        for (int v = 0; v < kVectors; ++v)
          sums[row][v] = hn::MulAdd(value, factors[v], sums[row][v]);
      }
      a += product.a_step;
      b += product.b_step;
    }
  }
#pragma GCC unroll 12
  for (int i = 0; i < kRows * kVectors; ++i) {
    const int64_t row = first + i / kVectors;
    const int64_t column = i % kVectors * kLanes;
    Vector sum = sums[i / kVectors][i % kVectors];
    if (product.addend != nullptr)
      sum = hn::Add(sum, Load(product.addend + row * product.addend_row + column));
    Store(sum, product.c + row * product.c_row + column);
  }
}

template <int kMostRows, int kVectors>
HWY_INLINE void MultiplySomeRows(const PanelProduct& product, int64_t first, int64_t count) {
  if (count == kMostRows) {
    MultiplyRows<kMostRows, kVectors>(product, first);
  } else if constexpr (kMostRows > 1) {
    MultiplySomeRows<kMostRows - 1, kVectors>(product, first, count);
  }
}

// The sums take up to 12 of AVX2's 16 registers. Few of them leave the processor waiting for its
// own results, so the last two blocks share their rows evenly.
template <int kVectors>
void MultiplyAllRows(const PanelProduct product) {
  constexpr int64_t kMostRows = kVectors == 1 ? 10 : 6;
  for (int64_t first = 0, count = 0; first < product.rows; first += count) {
    const int64_t left = product.rows - first;
    count = left >= 2 * kMostRows ? kMostRows : left > kMostRows ? (left + 1) / 2 : left;
    MultiplySomeRows<kMostRows, kVectors>(product, first, count);
  }
}

}  // namespace

void MultiplyPanel(const PanelProduct& product) {
  product.columns > kLanes ? MultiplyAllRows<kPanelVectors>(product) : MultiplyAllRows<1>(product);
}

int64_t CountLanes() { return kLanes; }

}  // namespace lockstep::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep {

HWY_EXPORT(MultiplyPanel);
HWY_EXPORT(CountLanes);

void Multiply(const PanelProduct& product) { HWY_DYNAMIC_DISPATCH(MultiplyPanel)(product); }

int64_t VectorLanes() { return HWY_DYNAMIC_DISPATCH(CountLanes)(); }

}  // namespace lockstep
#endif
