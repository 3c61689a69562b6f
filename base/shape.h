#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace lockstep {

// Sizes of a tensor's axes, outermost first. The shape of a sample has no batch axis.
using Shape = std::vector<int64_t>;

inline int64_t NumValues(std::span<const int64_t> shape) {
  int64_t count = 1;
  for (const int64_t size : shape) count *= size;
  return count;
}

// NumValues for shapes from a file or a peer: nothing if a size is negative, or if the product of
// the sizes other than 0 passes `limit`.
inline std::optional<int64_t> CheckedNumValues(std::span<const int64_t> shape, int64_t limit) {
  int64_t count = 1;
  for (const int64_t size : shape) {
    if (size == 0) continue;
    if (size < 0 || __builtin_mul_overflow(count, size, &count) || count > limit) {
      return std::nullopt;
    }
  }
  return NumValues(shape);
}

inline Shape WithoutOnes(Shape shape) {
  std::erase(shape, 1);
  return shape;
}

// "[1, 28, 28]"
inline std::string ShapeText(std::span<const int64_t> shape) {
  return absl::StrCat("[", absl::StrJoin(shape, ", "), "]");
}

inline constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
inline constexpr int64_t RoundUp(int64_t a, int64_t unit) { return CeilDiv(a, unit) * unit; }

// The integers from `begin` up to, but not including, `end`.
struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
  bool empty() const { return end <= begin; }
  bool Contains(int64_t value) const { return begin <= value && value < end; }
  bool operator==(const Range&) const = default;
};

// Part `index` of `total` things cut into `parts` runs as even as possible, larger ones first.
inline Range EvenPart(int64_t total, int64_t parts, int64_t index) {
  const int64_t size = total / parts;
  const int64_t larger = total % parts;
  const int64_t begin = index * size + std::min(index, larger);
  return {begin, begin + size + (index < larger ? 1 : 0)};
}

}  // namespace lockstep
