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

#include "base/bfloat16.h"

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

using Words = hn::RebindToUnsigned<Floats>;
using Halves = hn::Rebind<uint16_t, Floats>;

// As Bfloat16::Of, with the result in the upper half of each word.
HWY_INLINE hn::Vec<Words> RoundedBits(Vector values) {
  const auto bits = hn::BitCast(Words(), values);
  const auto is_odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(Words(), 1));
  return hn::IfThenElse(hn::RebindMask(Words(), hn::IsNaN(values)),
                        hn::Or(bits, hn::Set(Words(), 0x400000)),
                        hn::Add(hn::Add(bits, hn::Set(Words(), 0x7FFF)), is_odd));
}

HWY_INLINE Vector Rounded(Vector values) {
  return hn::BitCast(Floats(), hn::And(RoundedBits(values), hn::Set(Words(), 0xFFFF0000)));
}

HWY_INLINE Vector Load(const Bfloat16* from) {
  return hn::BitCast(Floats(),
                     hn::ShiftLeft<16>(hn::PromoteTo(Words(), hn::LoadU(Halves(), &from->bits))));
}

HWY_INLINE void Store(Vector values, Bfloat16* to) {
  hn::StoreU(hn::TruncateTo(Halves(), hn::ShiftRight<16>(RoundedBits(values))), Halves(),
             &to->bits);
}

HWY_INLINE Vector LoadFirst(const Bfloat16* from, int64_t count) {
  if (count >= kLanes) return Load(from);
  return hn::BitCast(
      Floats(), hn::ShiftLeft<16>(hn::PromoteTo(Words(), hn::LoadN(Halves(), &from->bits, count))));
}

HWY_INLINE void StoreFirst(Vector values, Bfloat16* to, int64_t count) {
  if (count >= kLanes) {
    Store(values, to);
  } else {
    hn::StoreN(hn::TruncateTo(Halves(), hn::ShiftRight<16>(RoundedBits(values))), Halves(),
               &to->bits, count);
  }
}

}  // namespace lockstep::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
