#include <algorithm>
#include <vector>

#include "kernels/cpu/parts.h"
#include "kernels/cpu/vector_kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/outliers.cc"
#include <hwy/foreach_target.h>

#include "kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::HWY_NAMESPACE {

// `votes` starts as zeros, and has room for the end of its last vector.
void VoteOnOutliers(int64_t rows, int64_t width, Range columns, const float* values,
                    int32_t* votes) {
  constexpr float kTiny = 1.0F / 8192;
  constexpr float kLarge = 1.0F / 16;
  constexpr int32_t kVotesOfTiny = 7;
  const hn::RebindToSigned<Floats> counts;
  const auto for_each = [&](const auto& visit) HWY_ATTR {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t c = columns.begin; c < columns.end; c += kLanes)
        visit(c, hn::Abs(LoadFirst(values + row * width + c, width - c)));
    }
  };
  std::vector<float> largest(RoundUp(width, kLanes));
  for_each([&](int64_t c, Vector size)
               HWY_ATTR { Store(hn::Max(size, Load(&largest[c])), &largest[c]); });
  for_each([&](int64_t c, Vector size) HWY_ATTR {
    const Vector top = Load(&largest[c]);
    const auto is_tiny = hn::Lt(size, hn::Mul(All(kTiny), top));
    const auto vote = hn::IfThenElse(hn::RebindMask(counts, is_tiny), hn::Set(counts, kVotesOfTiny),
                                     hn::Set(counts, -1));
    const auto abstains = hn::RebindMask(
        counts, hn::Or(hn::Eq(size, All(0)), hn::Ge(size, hn::Mul(All(kLarge), top))));
    hn::StoreU(hn::Add(hn::LoadU(counts, votes + c), hn::IfThenZeroElse(abstains, vote)), counts,
               votes + c);
  });
}

}  // namespace lockstep::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep {

HWY_EXPORT(VoteOnOutliers);

std::vector<bool> VectorFindOutliers(int64_t rows, int64_t width, const float* values) {
  constexpr int64_t kGroup = 16;  // The widest vector.
  std::vector<int32_t> votes(RoundUp(width, kGroup));
  InParts(CeilDiv(width, kGroup), rows * kGroup, [&](Range groups) {
    const Range columns = {groups.begin * kGroup, std::min(width, groups.end * kGroup)};
    HWY_DYNAMIC_DISPATCH(VoteOnOutliers)(rows, width, columns, values, votes.data());
  });
  std::vector<bool> found(width);
  for (int64_t c = 0; c < width; ++c) found[c] = votes[c] > 0;
  return found;
}

}  // namespace lockstep
#endif
