#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "base/bytes.h"
#include "base/element_type.h"
#include "base/file_watch.h"
#include "base/shape.h"
#include "base/status.h"

namespace lockstep {

// An array as a file holds it. Its first axis counts samples.
struct Array {
  static constexpr int64_t kMaxValues = int64_t{1} << 48;
  static constexpr int64_t kMaxSampleValues = int64_t{1} << 31;
  static constexpr size_t kMaxAxes = 16;

  // Checks that `bytes` holds exactly such an array.
  static absl::StatusOr<Array> Of(Shape shape, ElementType type, Bytes bytes,
                                  bool column_major = false);
  static absl::StatusOr<int64_t> BytesOf(const Shape& shape, ElementType type);

  int64_t samples() const { return shape[0]; }
  Shape sample_shape() const { return {shape.begin() + 1, shape.end()}; }

  // Converts one sample, into row-major order. T is float or double.
  template <typename T>
  void Read(int64_t sample, std::span<T> values) const;

  Shape shape;
  Shape strides;  // In elements.
  ElementType type;
  Bytes bytes;
  std::vector<std::string> names;  // See Dataset::Field.
};

// What a reader of arrays returns.
struct Arrays {
  std::map<std::string, Array> by_name;
  std::vector<std::shared_ptr<const FileWatch>> files;  // That are mapped.
  std::vector<std::string> notes;
  std::function<std::string(int64_t sample)> locate;  // Optional; see Dataset::Locate.
};

}  // namespace lockstep
