// Shares work among the compute threads, in a way that depends on their number alone.

#pragma once

#include <omp.h>

#include <algorithm>

#include "absl/functional/function_ref.h"
#include "base/shape.h"

namespace lockstep {

// Into how many parts `count` items are cut. Small work stays in one.
inline int NumParts(int64_t count, int64_t values_each) {
  constexpr int64_t kFewestSharedValues = 1 << 16;
  return count * values_each < kFewestSharedValues
             ? 1
             : static_cast<int>(std::min<int64_t>(count, omp_get_max_threads()));
}

inline void ForEachPart(int parts, int64_t count,
                        absl::FunctionRef<void(int part, Range items)> work) {
  if (parts == 1) {
    work(0, {0, count});
    return;
  }
#pragma omp parallel for schedule(static)
  for (int part = 0; part < parts; ++part) work(part, EvenPart(count, parts, part));
}

inline void InParts(int64_t count, int64_t values_each, absl::FunctionRef<void(Range)> work) {
  ForEachPart(NumParts(count, values_each), count, [&](int /*part*/, Range items) { work(items); });
}

}  // namespace lockstep
