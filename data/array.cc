#include "data/array.h"

namespace lockstep {
namespace {

template <typename T>
void ReadAxes(const Array& array, size_t axis, int64_t offset, std::span<T> values) {
  const char* start = array.bytes.data() + offset * array.type.bytes;
  // A run that is evenly spaced in the file is converted at once.
  size_t last = axis;
  while (last + 1 < array.shape.size() &&
         array.strides[last] == array.strides[last + 1] * array.shape[last + 1])
    ++last;
  if (last + 1 >= array.shape.size()) {
    ConvertElements(array.type, start, array.strides.back(), values);
    return;
  }
  const size_t part = values.size() / array.shape[axis];
  for (int64_t i = 0; i < array.shape[axis]; ++i)
    ReadAxes(array, axis + 1, offset + i * array.strides[axis], values.subspan(i * part, part));
}

}  // namespace

absl::StatusOr<int64_t> Array::BytesOf(const Shape& shape, ElementType type) {
  if (shape.empty() || shape.size() > kMaxAxes)
    return BadInput("it has ", shape.size(), " axes; expected 1 to ", kMaxAxes,
                    ", with the samples first");
  const std::optional<int64_t> values = CheckedNumValues(shape, kMaxValues);
  if (!values || !CheckedNumValues(std::span(shape).subspan(1), kMaxSampleValues)) {
    return BadInput("its shape ", ShapeText(shape), " is past the limit of ", kMaxSampleValues,
                    " values a sample, or of ", kMaxValues, " in all");
  }
  if (*values == 0 && shape[0] > 0)
    return BadInput("its shape ", ShapeText(shape), " leaves the samples empty");
  return *values * type.bytes;
}

absl::StatusOr<Array> Array::Of(Shape shape, ElementType type, Bytes bytes, bool column_major) {
  ASSIGN_OR_RETURN(const int64_t expected, BytesOf(shape, type));
  if (std::ssize(bytes) != expected) {
    return BadInput(
        std::ssize(bytes) < expected ? "the file is truncated" : "the file goes on after its array",
        ": expected ", expected, " bytes of data for the shape ", ShapeText(shape), ", found ",
        bytes.size());
  }
  Shape strides(shape.size());
  int64_t stride = 1;
  for (size_t i = 0; i < shape.size(); ++i) {
    const size_t axis = column_major ? i : shape.size() - 1 - i;
    strides[axis] = stride;
    stride *= shape[axis];
  }
  return Array{std::move(shape), std::move(strides), type, std::move(bytes)};
}

template <typename T>
void Array::Read(int64_t sample, std::span<T> values) const {
  ReadAxes(*this, 1, sample * strides[0], values);
}

template void Array::Read(int64_t, std::span<float>) const;
template void Array::Read(int64_t, std::span<double>) const;

}  // namespace lockstep
