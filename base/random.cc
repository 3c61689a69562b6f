#include "base/random.h"

#include <algorithm>
#include <bit>

namespace lockstep {

// A Feistel network permutes a power of four. Applying it until the result is below `size`
// restricts it to a permutation of 0 .. size-1.
int64_t Shuffled(Random random, int64_t size, int64_t index) {
  constexpr uint64_t kRounds = 8;
  const int half_bits = std::max<int>(2, (std::bit_width(static_cast<uint64_t>(size - 1)) + 1) / 2);
  const uint64_t mask = (uint64_t{1} << half_bits) - 1;
  uint64_t value = index;
  do {
    uint64_t left = value >> half_bits;
    uint64_t right = value & mask;
    for (uint64_t round = 0; round < kRounds; ++round) {
      const uint64_t mixed = left ^ (random.Block(right * kRounds + round)[0] & mask);
      left = right;
      right = mixed;
    }
    value = (left << half_bits) | right;
  } while (value >= static_cast<uint64_t>(size));
  return static_cast<int64_t>(value);
}

}  // namespace lockstep
