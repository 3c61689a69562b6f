#include "nn/layers/layers.h"
#include "nn/layers/window.h"

namespace lockstep {
namespace {

// Tensors: the weights, and perhaps a bias.
class ConvLayer : public Layer {
 public:
  explicit ConvLayer(const ConvSpec& one_sample) : spec_(one_sample) {}

  Traits traits() const override { return {.flops_per_sample = spec_.flops()}; }

  void Forward(const Pass& pass) const override {
    pass.kernels->Conv(SpecFor(pass), pass.inputs[0], pass.tensors[0], Bias(pass.tensors),
                       pass.outputs[0]);
  }

  void Backward(const Pass& pass) const override {
    const ConvSpec spec = SpecFor(pass);
    pass.kernels->ConvBackwardWeights(spec, pass.inputs[0], pass.output_gradients[0],
                                      pass.tensor_sums[0], Bias(pass.tensor_sums));
    if (pass.input_gradients[0])
      pass.kernels->ConvBackwardData(spec, pass.output_gradients[0], pass.tensors[0],
                                     pass.input_gradients[0]);
  }

 private:
  static DevicePtr Bias(const std::vector<DevicePtr>& tensors) {
    return tensors.size() > 1 ? tensors[1] : DevicePtr();
  }

  ConvSpec SpecFor(const Pass& pass) const {
    ConvSpec spec = spec_;
    spec.batch *= pass.batch;
    return spec;
  }

  const ConvSpec spec_;
};

absl::StatusOr<std::vector<int>> AddWeights(const Shape& shape, bool bias, GraphBuilder& builder) {
  const int64_t fan_in =
      CheckedNumValues(std::span(shape).subspan(1), GraphBuilder::kMaxValues).value_or(1);
  std::vector<int> tensors;
  ASSIGN_OR_RETURN(tensors.emplace_back(), builder.AddUniformWeight("weight", shape, fan_in));
  if (bias) {
    ASSIGN_OR_RETURN(tensors.emplace_back(), builder.AddUniformWeight("bias", {shape[0]}, fan_in));
  }
  return tensors;
}

}  // namespace

absl::StatusOr<int> AddConv(const proto::Layer::Conv& options, int input, GraphBuilder& builder) {
  const Value x = builder.value(input);
  RETURN_IF_ERROR(CheckRange("channels", options.channels(), 1));
  RETURN_IF_ERROR(CheckRange("groups", options.groups(), 1));
  ASSIGN_OR_RETURN(const Window window, MakeWindow({options.kernel(), options.stride(),
                                                    options.padding(), options.dilation()},
                                                   x.shape, x));
  const ConvSpec spec = {.in_channels = x.shape[0],
                         .out_channels = options.channels(),
                         .groups = options.groups(),
                         .window = window};
  if (spec.in_channels % spec.groups != 0 || spec.out_channels % spec.groups != 0) {
    return BadInput(spec.groups, " groups must divide both the ", spec.in_channels,
                    " channels of its input and its own ", spec.out_channels);
  }
  const size_t axes = x.shape.size() - 1;
  ASSIGN_OR_RETURN(
      const std::vector<int> tensors,
      AddWeights(WithAxes({spec.out_channels, spec.in_channels / spec.groups}, window.kernel, axes),
                 options.bias(), builder));
  ASSIGN_OR_RETURN(input, InLayout(input, 0, builder));
  return builder.AddNodeWithOutput(std::make_shared<ConvLayer>(spec), {input}, tensors,
                                   WithAxes({spec.out_channels}, window.output(), axes), 0);
}

absl::StatusOr<int> AddDense(const proto::Layer::Dense& options, int input, GraphBuilder& builder) {
  Shape shape = builder.value(input).shape;
  RETURN_IF_ERROR(CheckRange("units", options.units(), 1));
  if (shape.empty()) shape = {1};
  const ConvSpec spec = {.batch = NumValues(shape) / shape.back(),
                         .in_channels = shape.back(),
                         .out_channels = options.units()};
  ASSIGN_OR_RETURN(const std::vector<int> tensors,
                   AddWeights({spec.out_channels, spec.in_channels}, options.bias(), builder));
  ASSIGN_OR_RETURN(input, InLayout(input, kRowMajor, builder));
  shape.back() = spec.out_channels;
  return builder.AddNodeWithOutput(std::make_shared<ConvLayer>(spec), {input}, tensors, shape);
}

}  // namespace lockstep
