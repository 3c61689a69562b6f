// What the Highway kernels share. It is compiled once for each instruction set.

#if defined(LOCKSTEP_VECTORS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LOCKSTEP_VECTORS_INL_H
#undef LOCKSTEP_VECTORS_INL_H
#else
#define LOCKSTEP_VECTORS_INL_H
#endif

#include <hwy/highway.h>

#include <array>
#include <cstring>

HWY_BEFORE_NAMESPACE();
namespace lockstep::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
using Floats = hn::ScalableTag<float>;
using Vector = hn::Vec<Floats>;
inline constexpr int64_t kLanes = hn::MaxLanes(Floats());

HWY_INLINE Vector All(float value) { return hn::Set(Floats(), value); }
HWY_INLINE Vector Load(const float* from) { return hn::LoadU(Floats(), from); }
HWY_INLINE void Store(Vector values, float* to) { hn::StoreU(values, Floats(), to); }

// For these two, `count` is positive and may exceed a vector.
HWY_INLINE Vector LoadFirst(const float* from, int64_t count) {
  return count >= kLanes ? Load(from) : hn::LoadN(Floats(), from, count);
}

// Before AVX-512, a masked store takes many times as long as two that overlap.
HWY_INLINE void StoreFirst(Vector values, float* to, int64_t count) {
  constexpr int64_t kHalf = kLanes / 2;
  if (count >= kLanes) {
    Store(values, to);
  } else if (HWY_TARGET <= HWY_AVX3 || count < kHalf) {
    hn::StoreN(values, Floats(), to, count);
  } else {
    HWY_ALIGN std::array<float, kLanes> whole;
    Store(values, whole.data());
    std::memcpy(to, whole.data(), kHalf * sizeof(float));
    std::memcpy(to + count - kHalf, whole.data() + count - kHalf, kHalf * sizeof(float));
  }
}

}  // namespace lockstep::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
