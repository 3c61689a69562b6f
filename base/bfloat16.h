#pragma once

#include <bit>
#include <cstdint>

namespace lockstep {

// The upper half of a float. Both hosts and GPUs round to it in this way: to the nearest, and from
// a tie to the even one.
struct Bfloat16 {
  static constexpr Bfloat16 Of(float value) {
    const auto bits = std::bit_cast<uint32_t>(value);
    const bool is_nan = (bits & 0x7FFFFFFF) > 0x7F800000;
    return {
        static_cast<uint16_t>((is_nan ? bits | 0x400000 : bits + 0x7FFF + (bits >> 16 & 1)) >> 16)};
  }
  // NOLINTNEXTLINE(google-explicit-constructor): it loses nothing.
  constexpr operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }

  uint16_t bits;
};

}  // namespace lockstep
