// The number formats that data and weight files hold.

#pragma once

#include <cstdint>
#include <span>

namespace lockstep {

struct ElementType {
  enum Kind : uint8_t { kSigned, kUnsigned, kFloat, kBrainFloat };

  Kind kind = kFloat;
  int bytes = 4;  // 1, 2, 4 or 8. A float has at least 2, a brain float exactly 2.
  bool big_endian = false;

  bool operator==(const ElementType&) const = default;
};

// Converts `values.size()` elements that start at `source`, which may have any alignment, and are
// `stride` elements apart. T is float or double.
template <typename T>
void ConvertElements(ElementType type, const char* source, int64_t stride, std::span<T> values);

}  // namespace lockstep
