// Named tensors in the safetensors format.

#pragma once

#include <map>
#include <string>

#include "base/bytes.h"
#include "base/element_type.h"
#include "base/file.h"
#include "base/shape.h"
#include "base/status.h"

namespace lockstep {

// A tensor as a file holds it, in row-major order.
struct StoredTensor {
  Shape shape;
  ElementType type;
  Bytes bytes;
  bool is_boolean = false;
  bool is_finite = true;  // As far as its values have been looked at.

  // Without its bytes. `dtype` is a name of the format, such as "F32".
  static absl::StatusOr<StoredTensor> Of(std::string_view dtype, Shape shape);
  std::string_view dtype() const;
  int64_t size_bytes() const { return NumValues(shape) * type.bytes; }

  // Converts the values from number `first` on.
  void Read(int64_t first, std::span<float> values) const {
    ConvertElements(type, bytes.data() + first * type.bytes, 1, values);
  }
};

using StoredTensors = std::map<std::string, StoredTensor>;

// The tensors point into `file`.
absl::StatusOr<StoredTensors> ParseSafetensors(const Bytes& file);

using Metadata = std::map<std::string, std::string>;
absl::StatusOr<Metadata> ParseSafetensorsMetadata(const Bytes& file);

// The start of a file with these shapes and types, and the byte at which each tensor begins in it.
struct SafetensorsHeader {
  explicit SafetensorsHeader(const StoredTensors& tensors, const Metadata& metadata = {});

  std::string bytes;
  std::map<std::string, int64_t> offsets;
};

// Writes a file whose tensors arrive in pieces, in any order. It appears only when it is whole.
class SafetensorsWriter {
 public:
  // The shapes and types of `tensors` count, and not their bytes.
  static absl::StatusOr<SafetensorsWriter> Make(const std::string& path,
                                                const StoredTensors& tensors);

  absl::Status Write(const std::string& name, int64_t offset_bytes, std::string_view bytes) const {
    return file_.WriteAt(header_.offsets.at(name) + offset_bytes, bytes);
  }
  absl::Status Commit() { return file_.Commit(); }

 private:
  SafetensorsWriter(NewFile file, const StoredTensors& tensors)
      : file_(std::move(file)), header_(tensors) {}

  NewFile file_;
  SafetensorsHeader header_;
};

}  // namespace lockstep
