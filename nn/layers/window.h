// From a model file's lists of sizes to the kernels' windows.

#pragma once

#include <span>

#include "base/shape.h"
#include "base/status.h"
#include "kernels/specs.h"
#include "nn/graph.h"

namespace lockstep {

// Each list has one size for each spatial axis, or one for all, or none for the default.
struct WindowOptions {
  std::span<const int64_t> kernel;
  std::span<const int64_t> stride;
  std::span<const int64_t> padding;
  std::span<const int64_t> dilation;
};

// `sample` is [channels, ...] with 1 to 3 spatial axes; `input` is named if it is not, or is too
// small.
absl::StatusOr<Window> MakeWindow(const WindowOptions& options, const Shape& sample,
                                  const Value& input);

// `leading`, followed by the last `axes` of `dims`.
Shape WithAxes(Shape leading, const Dims& dims, size_t axes);

}  // namespace lockstep
