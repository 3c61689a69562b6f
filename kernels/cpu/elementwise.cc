#include "kernels/cpu/vector_kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/elementwise.cc"
#include <hwy/foreach_target.h>

#include "kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::HWY_NAMESPACE {
namespace {

// to = combine(a, b). It may work in place.
template <typename From, typename To, typename Combine>
HWY_INLINE void Map(int64_t count, const From* a, const From* b, To* to, const Combine combine) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) Store(combine(Load(a + i), Load(b + i)), to + i);
  if (i < count)
    StoreFirst(combine(LoadFirst(a + i, count - i), LoadFirst(b + i, count - i)), to + i,
               count - i);
}

template <typename From>
void RoundFrom(int64_t count, const From* from, DevicePtr to) {
  if (to.is_bfloat16()) {
    Map(count, from, from, to.as<Bfloat16>(),
        [](Vector value, Vector /*same*/) HWY_ATTR { return value; });
  } else {
    Map(count, from, from, to.as(),
        [](Vector value, Vector /*same*/) HWY_ATTR { return Rounded(value); });
  }
}

}  // namespace

void AddValues(int64_t count, DevicePtr a, DevicePtr b, DevicePtr sum) {
  const auto add = [](Vector x, Vector y) HWY_ATTR { return hn::Add(x, y); };
  sum.is_bfloat16() ? Map(count, a.as<Bfloat16>(), b.as<Bfloat16>(), sum.as<Bfloat16>(), add)
                    : Map(count, a.as(), b.as(), sum.as(), add);
}

void RoundValues(int64_t count, DevicePtr from, DevicePtr to) {
  from.is_bfloat16() ? RoundFrom(count, from.as<Bfloat16>(), to) : RoundFrom(count, from.as(), to);
}

void GateValues(int64_t count, DevicePtr gates, DevicePtr from, DevicePtr to) {
  const auto open = [](Vector gate, Vector value)
                        HWY_ATTR { return hn::IfThenZeroElse(hn::Le(gate, All(0)), value); };
  to.is_bfloat16() ? Map(count, gates.as<Bfloat16>(), from.as<Bfloat16>(), to.as<Bfloat16>(), open)
                   : Map(count, gates.as(), from.as(), to.as(), open);
}

bool FindNan(int64_t count, const float* values) {
  auto found = hn::IsNaN(All(0));
  for (int64_t i = 0; i < count; i += kLanes)
    found = hn::Or(found, hn::IsNaN(LoadFirst(values + i, count - i)));
  return !hn::AllFalse(Floats(), found);
}

}  // namespace lockstep::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep {

HWY_EXPORT(AddValues);
HWY_EXPORT(RoundValues);
HWY_EXPORT(GateValues);
HWY_EXPORT(FindNan);

void VectorAdd(int64_t count, DevicePtr a, DevicePtr b, DevicePtr sum) {
  HWY_DYNAMIC_DISPATCH(AddValues)(count, a, b, sum);
}

void VectorRound(int64_t count, DevicePtr from, DevicePtr to) {
  HWY_DYNAMIC_DISPATCH(RoundValues)(count, from, to);
}

void VectorGate(int64_t count, DevicePtr gates, DevicePtr from, DevicePtr to) {
  HWY_DYNAMIC_DISPATCH(GateValues)(count, gates, from, to);
}

bool VectorHasNan(int64_t count, const float* values) {
  return HWY_DYNAMIC_DISPATCH(FindNan)(count, values);
}

}  // namespace lockstep
#endif
