// Counter-based random numbers. A value depends on what it is drawn for and on nothing else, so
// any node can draw it, in any order, and get the same.

#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <numbers>
#include <string_view>

#include "base/cuda_mark.h"

namespace lockstep {

using RandomBlock = std::array<uint32_t, 4>;

// Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011).
constexpr RandomBlock Philox(RandomBlock counter, uint64_t key) {
  auto key_low = static_cast<uint32_t>(key);
  auto key_high = static_cast<uint32_t>(key >> 32);
  for (int round = 0; round < 10; ++round) {
    const uint64_t a = uint64_t{0xD2511F53} * counter[0];
    const uint64_t b = uint64_t{0xCD9E8D57} * counter[2];
    counter = {static_cast<uint32_t>(b >> 32) ^ counter[1] ^ key_low, static_cast<uint32_t>(b),
               static_cast<uint32_t>(a >> 32) ^ counter[3] ^ key_high, static_cast<uint32_t>(a)};
    key_low += 0x9E3779B9;
    key_high += 0xBB67AE85;
  }
  return counter;
}

// Maps 32 random bits to [0, 1).
constexpr float UnitFloat(uint32_t bits) { return static_cast<float>(bits >> 8) * 0x1p-24F; }

// An endless array of random values. `For` derives an independent one:
//   Random(seed).For("dropout").For(epoch).For(sample).Uniform(i)
class Random {
 public:
  constexpr explicit Random(uint64_t key = 0) : key_(key) {}

  constexpr uint64_t key() const { return key_; }

  constexpr Random For(uint64_t number) const {
    const RandomBlock block = Draw(number, /*domain=*/1);
    return Random(block[0] | (uint64_t{block[1]} << 32));
  }
  constexpr Random For(std::string_view name) const {
    Random derived = For(name.size());
    for (const char c : name) derived = derived.For(static_cast<unsigned char>(c));
    return derived;
  }

  // Bits(4 * index) to Bits(4 * index + 3) at once.
  constexpr RandomBlock Block(uint64_t index) const { return Draw(index, /*domain=*/0); }
  constexpr uint32_t Bits(uint64_t index) const { return Block(index / 4)[index % 4]; }
  constexpr float Uniform(uint64_t index) const { return UnitFloat(Bits(index)); }

  // Standard normal. It is computed in double, so that maths libraries agree on the float.
  LOCKSTEP_HOST_DEVICE float Normal(uint64_t index) const {
    const RandomBlock block = Block(index);
    const double radius = std::sqrt(-2 * std::log((block[0] + 1.0) * 0x1p-32));
    return static_cast<float>(radius * std::cos(2 * std::numbers::pi * block[1] * 0x1p-32));
  }

 private:
  constexpr RandomBlock Draw(uint64_t index, uint32_t domain) const {
    return Philox({static_cast<uint32_t>(index), static_cast<uint32_t>(index >> 32), domain, 0},
                  key_);
  }

  uint64_t key_;
};

// Where `index` goes in a random order of 0 .. size-1. It needs no table, whatever the size.
int64_t Shuffled(Random random, int64_t size, int64_t index);

}  // namespace lockstep
