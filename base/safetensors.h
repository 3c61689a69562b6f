// Named tensors in the safetensors format.

#pragma once

#include <map>
#include <string>

#include "base/bytes.h"
#include "base/element_type.h"
#include "base/shape.h"
#include "base/status.h"

namespace lockstep {

// A tensor as a file holds it, in row-major order.
struct StoredTensor {
  Shape shape;
  ElementType type;
  Bytes bytes;

  // Converts the values from number `first` on.
  void Read(int64_t first, std::span<float> values) const {
    ConvertElements(type, bytes.data() + first * type.bytes, 1, values);
  }
};

using StoredTensors = std::map<std::string, StoredTensor>;

// The tensors point into `file`.
absl::StatusOr<StoredTensors> ParseSafetensors(const Bytes& file);

absl::Status WriteSafetensors(const std::string& path, const StoredTensors& tensors);

}  // namespace lockstep
