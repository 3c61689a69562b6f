// With --dtype=bfloat16 every layer computes with its matrices and filters rounded to that type. So
// a pull can carry them in half the bytes, and the bits are those of a pull through shared memory.

#pragma once

#include <span>

#include "base/bytes.h"
#include "protocol/layout.h"

namespace lockstep {

inline bool IsRoundedInBfloat16(const proto::TensorSpec& tensor) {
  return tensor.kind() == proto::TensorSpec::WEIGHT && tensor.shape_size() >= 2;
}

// The parts of a chunk one after the other, each in its type.
Bytes HalfPullOf(const Layout& layout, int chunk, std::span<const float> values);
// The chunk's floats. Empty unless `payload` has the size that the above gives.
Bytes ChunkOfHalfPull(const Layout& layout, int chunk, const Bytes& payload);

}  // namespace lockstep
