#include "nn/layers/window.h"

#include "nn/builder.h"

namespace lockstep {
namespace {

constexpr int64_t kLargestSetting = 1 << 16;

absl::StatusOr<Window> SettingsOf(const WindowOptions& options, const Shape& sample,
                                  const Value& input) {
  ASSIGN_OR_RETURN(const size_t axes, SpatialAxes(sample, input));
  if (options.kernel.empty()) return BadInput("it needs a kernel size");
  Window window;
  std::copy(sample.begin() + 1, sample.end(), window.input.end() - axes);
  RETURN_IF_ERROR(SpreadSetting("kernel", options.kernel, axes, 1, window.kernel));
  RETURN_IF_ERROR(SpreadSetting("stride", options.stride, axes, 1, window.stride));
  RETURN_IF_ERROR(SpreadSetting("padding", options.padding, axes, 0, window.padding));
  RETURN_IF_ERROR(SpreadSetting("dilation", options.dilation, axes, 1, window.dilation));
  return window;
}

}  // namespace

absl::StatusOr<size_t> SpatialAxes(const Shape& sample, const Value& input) {
  if (sample.size() < 2 || sample.size() > 4)
    return ShapeError(input, "[channels, ...] with 1 to 3 spatial axes");
  return sample.size() - 1;
}

absl::Status SpreadSetting(std::string_view name, std::span<const int64_t> given, size_t axes,
                           int64_t lowest, Dims& dims) {
  if (given.size() > 1 && given.size() != axes) {
    return BadInput(name, " has ", given.size(), " sizes, but the input has ", axes,
                    axes == 1 ? " spatial axis" : " spatial axes");
  }
  for (size_t i = 0; i < axes && !given.empty(); ++i) {
    dims[3 - axes + i] = given[given.size() == 1 ? 0 : i];
    RETURN_IF_ERROR(CheckRange(name, dims[3 - axes + i], lowest, kLargestSetting));
  }
  return absl::OkStatus();
}

absl::StatusOr<Window> MakeTransposedWindow(const WindowOptions& options,
                                            std::span<const int64_t> output_padding,
                                            const Value& sample) {
  ASSIGN_OR_RETURN(Window window, SettingsOf(options, sample.shape, sample));
  Dims extra = {0, 0, 0};
  RETURN_IF_ERROR(
      SpreadSetting("output_padding", output_padding, sample.shape.size() - 1, 0, extra));
  for (int i = 0; i < 3; ++i) {
    RETURN_IF_ERROR(CheckRange("output_padding", extra[i], 0, window.stride[i] - 1));
    window.input[i] = (window.input[i] - 1) * window.stride[i] - 2 * window.padding[i] +
                      window.dilation[i] * (window.kernel[i] - 1) + extra[i] + 1;
    if (window.input[i] < 1) return BadInput("its padding leaves no output");
  }
  if (!CheckedNumValues(window.input, GraphBuilder::kMaxValues))
    return BadInput("its output is too large");
  return window;
}

absl::StatusOr<Window> MakeWindow(const WindowOptions& options, const Shape& sample,
                                  const Value& input) {
  ASSIGN_OR_RETURN(const Window window, SettingsOf(options, sample, input));
  const size_t axes = sample.size() - 1;
  const std::optional<int64_t> positions =
      CheckedNumValues(window.output(), GraphBuilder::kMaxValues);
  if (!positions || Volume(window.kernel) > GraphBuilder::kMaxValues)
    return BadInput("its kernel or its output is too large");
  if (*positions > 0) return window;
  Dims smallest{};
  for (int i = 0; i < 3; ++i)
    smallest[i] = std::max<int64_t>(
        1, window.dilation[i] * (window.kernel[i] - 1) + 1 - 2 * window.padding[i]);
  return ShapeError(input, ShapeText(WithAxes({sample[0]}, smallest, axes)) + " or larger");
}

Shape WithAxes(Shape leading, const Dims& dims, size_t axes) {
  leading.insert(leading.end(), dims.end() - axes, dims.end());
  return leading;
}

}  // namespace lockstep
