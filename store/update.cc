#include "store/update.h"

#include <algorithm>
#include <array>

#include "protocol/tree.h"
#include "store/work_sharing.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "store/update.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace lockstep::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using Floats = hn::CappedTag<float, 16>;
using Vector = hn::Vec<Floats>;

// Partial sums of this many values stay in the first-level cache.
constexpr int64_t kBlockValues = 256;
constexpr int kStackDepth = kMaxTreeLevel + 1;
using Scratch = std::array<std::array<float, kBlockValues>, kStackDepth>;

const float* SumBlock(const Terms& terms, int64_t begin, int64_t count, Scratch& scratch) {
  const Floats d;
  std::array<const float*, kStackDepth> stack{};
  int depth = 0;
  for (size_t term = 0; term < terms.values.size(); ++term) {
    stack[depth++] = terms.values[term] + begin;
    for (int add = 0; add < terms.adds[term]; ++add) {
      const float* right = stack[--depth];
      const float* left = stack[depth - 1];
      float* sum = scratch[depth - 1].data();
      for (int64_t i = 0; i < count; i += hn::Lanes(d)) {
        hn::StoreU(hn::Add(hn::LoadU(d, left + i), hn::LoadU(d, right + i)), d, sum + i);
      }
      stack[depth - 1] = sum;
    }
  }
  return stack[0];
}

HWY_INLINE Vector Times(float factor, Vector v) { return hn::Mul(hn::Set(Floats(), factor), v); }

template <UpdateRule::Kind kKind>
HWY_INLINE Vector Updated(const UpdateRule& rule, const UpdateArrays& arrays, Vector sum,
                          int64_t i) {
  if constexpr (kKind == UpdateRule::kStoreSum) return sum;
  const Floats d;
  const Vector before = hn::LoadU(d, arrays.before + i);
  Vector g = hn::Div(sum, hn::Set(d, rule.samples));
  if constexpr (kKind == UpdateRule::kMovingAverage) {
    return hn::Add(Times(1 - rule.momentum, before), Times(rule.momentum, g));
  }
  g = Times(rule.scale, g);
  if (rule.clip > 0) g = hn::Clamp(g, hn::Set(d, -rule.clip), hn::Set(d, rule.clip));
  g = hn::Add(g, Times(rule.decay, before));
  if constexpr (kKind == UpdateRule::kSgd) {
    if (rule.momentum != 0) {
      const Vector velocity =
          hn::Add(Times(rule.momentum, hn::LoadU(d, arrays.first_moment + i)), g);
      hn::StoreU(velocity, d, arrays.first_moment + i);
      g = rule.nesterov ? hn::Add(g, Times(rule.momentum, velocity)) : velocity;
    }
    return hn::Sub(before, Times(rule.rate, g));
  }
  if constexpr (kKind == UpdateRule::kAdagrad) {
    const Vector squares = hn::Add(hn::LoadU(d, arrays.first_moment + i), hn::Mul(g, g));
    hn::StoreU(squares, d, arrays.first_moment + i);
    return hn::Sub(
        before, Times(rule.rate, hn::Div(g, hn::Add(hn::Sqrt(squares), hn::Set(d, rule.epsilon)))));
  }
  Vector mean = hn::LoadU(d, arrays.first_moment + i);
  mean = hn::Add(mean, Times(rule.one_minus_beta1, hn::Sub(g, mean)));
  const Vector square = hn::Add(Times(rule.beta2, hn::LoadU(d, arrays.second_moment + i)),
                                hn::Mul(Times(rule.one_minus_beta2, g), g));
  hn::StoreU(mean, d, arrays.first_moment + i);
  hn::StoreU(square, d, arrays.second_moment + i);
  const Vector denominator = hn::Add(hn::Div(hn::Sqrt(square), hn::Set(d, rule.root_of_correction)),
                                     hn::Set(d, rule.epsilon));
  return hn::Sub(Times(rule.shrink, before), Times(rule.rate, hn::Div(mean, denominator)));
}

// `rule` and `arrays` are copies, so that the compiler knows that no store changes them.
template <UpdateRule::Kind kKind>
bool Pass(const Terms& terms, const UpdateRule rule, const UpdateArrays arrays, Range range) {
  const Floats d;
  HWY_ALIGN Scratch scratch;
  auto finite = hn::IsFinite(hn::Zero(d));
  for (int64_t begin = range.begin; begin < range.end; begin += kBlockValues) {
    const int64_t count = std::min(kBlockValues, range.end - begin);
    const float* sums = SumBlock(terms, begin, count, scratch);
    for (int64_t i = 0; i < count; i += hn::Lanes(d)) {
      const Vector sum = hn::LoadU(d, sums + i);
      const Vector after = Updated<kKind>(rule, arrays, sum, begin + i);
      hn::StoreU(after, d, arrays.after + begin + i);
      finite = hn::And(finite, hn::And(hn::IsFinite(sum), hn::IsFinite(after)));
    }
  }
  return hn::AllTrue(d, finite);
}

}  // namespace

bool SumAndUpdateVectors(const Terms& terms, const UpdateRule& rule, const UpdateArrays& arrays,
                         Range range) {
  switch (rule.kind) {
    case UpdateRule::kStoreSum:
      return Pass<UpdateRule::kStoreSum>(terms, rule, arrays, range);
    case UpdateRule::kMovingAverage:
      return Pass<UpdateRule::kMovingAverage>(terms, rule, arrays, range);
    case UpdateRule::kAdagrad:
      return Pass<UpdateRule::kAdagrad>(terms, rule, arrays, range);
    case UpdateRule::kSgd:
      return Pass<UpdateRule::kSgd>(terms, rule, arrays, range);
    case UpdateRule::kAdam:
      break;
  }
  return Pass<UpdateRule::kAdam>(terms, rule, arrays, range);
}

}  // namespace lockstep::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep {

HWY_EXPORT(SumAndUpdateVectors);

bool SumAndUpdate(const Terms& terms, const UpdateRule& rule, const UpdateArrays& arrays,
                  Range range) {
  return WorkSharing::Share(range, [&](Range stretch) {
    return HWY_DYNAMIC_DISPATCH(SumAndUpdateVectors)(terms, rule, arrays, stretch);
  });
}

}  // namespace lockstep
#endif
