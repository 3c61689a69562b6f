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

// How many `sample` has. It must be [channels, ...] with 1 to 3 of them, or `input` is named.
absl::StatusOr<size_t> SpatialAxes(const Shape& sample, const Value& input);

// Sets the last `axes` of `dims` from one of those lists, called `name`.
absl::Status SpreadSetting(std::string_view name, std::span<const int64_t> given, size_t axes,
                           int64_t lowest, Dims& dims);

// The window of the convolution that would take a larger input to the size of `sample`.
absl::StatusOr<Window> MakeTransposedWindow(const WindowOptions& options,
                                            std::span<const int64_t> output_padding,
                                            const Value& sample);

// `input` is named if `sample` is too small.
absl::StatusOr<Window> MakeWindow(const WindowOptions& options, const Shape& sample,
                                  const Value& input);

// `leading`, followed by the last `axes` of `dims`.
Shape WithAxes(Shape leading, const Dims& dims, size_t axes);

}  // namespace lockstep
