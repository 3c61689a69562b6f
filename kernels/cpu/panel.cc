#include "kernels/cpu/panel.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/panel.cc"
#include <hwy/foreach_target.h>

#include "kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::HWY_NAMESPACE {
namespace {

// With a panel's two vectors, its sums take 12 of AVX2's 16 registers.
constexpr int kMostRows = 6;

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
#pragma GCC unroll 6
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

// Few rows leave the processor waiting for its own results, so 8 go as 4 and 4.
template <int kVectors>
void MultiplyAllRows(const PanelProduct product) {
  int64_t first = 0;
  for (; product.rows - first >= kMostRows && product.rows - first != 8; first += kMostRows)
    MultiplyRows<kMostRows, kVectors>(product, first);
  for (; product.rows - first >= 4; first += 4) MultiplyRows<4, kVectors>(product, first);
  if (product.rows - first == 3) MultiplyRows<3, kVectors>(product, first);
  if (product.rows - first == 2) MultiplyRows<2, kVectors>(product, first);
  if (product.rows - first == 1) MultiplyRows<1, kVectors>(product, first);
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
