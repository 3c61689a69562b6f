#include "nn/layers/window.h"

#include "nn/builder.h"

namespace lockstep {
namespace {

constexpr int64_t kLargestSetting = 1 << 16;

absl::Status Spread(std::string_view name, std::span<const int64_t> given, size_t axes,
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

}  // namespace

absl::StatusOr<Window> MakeWindow(const WindowOptions& options, const Shape& sample,
                                  const Value& input) {
  if (sample.size() < 2 || sample.size() > 4)
    return ShapeError(input, "[channels, ...] with 1 to 3 spatial axes");
  if (options.kernel.empty()) return BadInput("it needs a kernel size");
  const size_t axes = sample.size() - 1;
  Window window;
  std::copy(sample.begin() + 1, sample.end(), window.input.end() - axes);
  RETURN_IF_ERROR(Spread("kernel", options.kernel, axes, 1, window.kernel));
  RETURN_IF_ERROR(Spread("stride", options.stride, axes, 1, window.stride));
  RETURN_IF_ERROR(Spread("padding", options.padding, axes, 0, window.padding));
  RETURN_IF_ERROR(Spread("dilation", options.dilation, axes, 1, window.dilation));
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
