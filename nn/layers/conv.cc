#include "nn/layers/layers.h"
#include "nn/layers/window.h"

namespace lockstep {
namespace {

// Tensors: the weights, and perhaps a bias.
class ConvLayer : public Layer {
 public:
  explicit ConvLayer(const ConvSpec& one_sample) : spec_(one_sample) {}

  // A small dense layer would gain nothing, and is often the one that has a table's features or
  // gives the prediction.
  Traits traits() const override {
    constexpr int64_t kFewestUnits = 32;
    const bool is_small =
        spec_.is_dense() && std::min(spec_.in_channels, spec_.out_channels) < kFewestUnits;
    return {.flops_per_sample = spec_.flops(),
            .precision = is_small ? kFloatsOnly : kPrefersBfloat16};
  }

  void Forward(const Pass& pass) const override {
    pass.kernels->Conv(SpecFor(pass), pass.inputs[0], pass.tensors[0], Bias(pass.tensors),
                       pass.outputs[0]);
  }

  void Backward(const Pass& pass) const override {
    const ConvSpec spec = SpecFor(pass);
    if (!pass.is_frozen)
      pass.kernels->ConvBackwardWeights(spec, pass.inputs[0], pass.output_gradients[0],
                                        pass.tensor_sums[0], Bias(pass.tensor_sums));
    if (pass.input_gradients[0])
      pass.kernels->ConvBackwardData(spec, pass.output_gradients[0], pass.tensors[0],
                                     pass.input_gradients[0]);
  }

  std::optional<ConvSpec> AsConv() const override { return spec_; }

 protected:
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

// Its passes are those of the convolution from its output to its input, the other way round.
class TransposedConvLayer : public ConvLayer {
 public:
  using ConvLayer::ConvLayer;

  std::optional<ConvSpec> AsConv() const override { return std::nullopt; }

  Traits traits() const override {
    return {.state_values_per_sample = spec_.input_values(), .flops_per_sample = spec_.flops()};
  }

  void Forward(const Pass& pass) const override {
    const ConvSpec spec = SpecFor(pass);
    pass.kernels->ConvBackwardData(spec, pass.inputs[0], pass.tensors[0], pass.outputs[0]);
    if (!Bias(pass.tensors)) return;
    pass.kernels->CopyRows(spec.input_values() / spec.in_channels, spec.in_channels,
                           Bias(pass.tensors), 0, pass.state, spec.in_channels);
    pass.kernels->Add(spec.input_values(), pass.outputs[0], pass.state, pass.outputs[0]);
  }

  void Backward(const Pass& pass) const override {
    const ConvSpec spec = SpecFor(pass);
    const DevicePtr dy = pass.output_gradients[0];
    if (pass.input_gradients[0])
      pass.kernels->Conv(spec, dy, pass.tensors[0], {}, pass.input_gradients[0]);
    if (pass.is_frozen) return;
    pass.kernels->ConvBackwardWeights(spec, dy, pass.inputs[0], pass.tensor_sums[0], {});
    if (Bias(pass.tensor_sums))
      pass.kernels->SumRows(spec.input_values() / spec.in_channels, spec.in_channels, dy,
                            Bias(pass.tensor_sums));
  }
};

absl::Status CheckChannels(int64_t groups, int64_t of_input, int64_t own) {
  RETURN_IF_ERROR(CheckRange("channels", own, 1));
  RETURN_IF_ERROR(CheckRange("groups", groups, 1));
  if (of_input % groups == 0 && own % groups == 0) return absl::OkStatus();
  return BadInput(groups, " groups must divide both the ", of_input,
                  " channels of its input and its own ", own);
}

Shape WeightShape(const ConvSpec& spec, size_t axes) {
  return WithAxes({spec.out_channels, spec.in_channels / spec.groups}, spec.window.kernel, axes);
}

// `biases` may be 0.
absl::StatusOr<std::vector<int>> AddWeights(const Shape& shape, int64_t biases,
                                            GraphBuilder& builder) {
  const int64_t fan_in =
      CheckedNumValues(std::span(shape).subspan(1), GraphBuilder::kMaxValues).value_or(1);
  std::vector<int> tensors;
  ASSIGN_OR_RETURN(tensors.emplace_back(), builder.AddUniformWeight("weight", shape, fan_in));
  if (biases > 0) {
    ASSIGN_OR_RETURN(tensors.emplace_back(), builder.AddUniformWeight("bias", {biases}, fan_in));
  }
  return tensors;
}

}  // namespace

absl::StatusOr<int> AddConv(const proto::Layer::Conv& options, int input, GraphBuilder& builder) {
  const Value x = builder.value(input);
  ASSIGN_OR_RETURN(const Window window, MakeWindow({options.kernel(), options.stride(),
                                                    options.padding(), options.dilation()},
                                                   x.shape, x));
  const ConvSpec spec = {.in_channels = x.shape[0],
                         .out_channels = options.channels(),
                         .groups = options.groups(),
                         .window = window};
  RETURN_IF_ERROR(CheckChannels(spec.groups, spec.in_channels, spec.out_channels));
  const size_t axes = x.shape.size() - 1;
  ASSIGN_OR_RETURN(
      const std::vector<int> tensors,
      AddWeights(WeightShape(spec, axes), options.bias() ? spec.out_channels : 0, builder));
  ASSIGN_OR_RETURN(input, InLayout(input, 0, builder));
  return builder.AddNodeWithOutput(std::make_shared<ConvLayer>(spec), {input}, tensors,
                                   WithAxes({spec.out_channels}, window.output(), axes), 0);
}

absl::StatusOr<int> AddTransposedConv(const proto::Layer::TransposedConv& options, int input,
                                      GraphBuilder& builder) {
  const Value x = builder.value(input);
  ASSIGN_OR_RETURN(const Window window,
                   MakeTransposedWindow(
                       {options.kernel(), options.stride(), options.padding(), options.dilation()},
                       options.output_padding(), x));
  RETURN_IF_ERROR(CheckChannels(options.groups(), x.shape[0], options.channels()));
  const ConvSpec spec = {.in_channels = options.channels(),
                         .out_channels = x.shape[0],
                         .groups = options.groups(),
                         .window = window};
  const size_t axes = x.shape.size() - 1;
  ASSIGN_OR_RETURN(
      const std::vector<int> tensors,
      AddWeights(WeightShape(spec, axes), options.bias() ? options.channels() : 0, builder));
  ASSIGN_OR_RETURN(input, InLayout(input, 0, builder));
  return builder.AddNodeWithOutput(std::make_shared<TransposedConvLayer>(spec), {input}, tensors,
                                   WithAxes({options.channels()}, window.input, axes), 0);
}

absl::StatusOr<int> AddDense(const proto::Layer::Dense& options, int input, GraphBuilder& builder) {
  Shape shape = builder.value(input).shape;
  RETURN_IF_ERROR(CheckRange("units", options.units(), 1));
  if (shape.empty()) shape = {1};
  const ConvSpec spec = {.batch = NumValues(shape) / shape.back(),
                         .in_channels = shape.back(),
                         .out_channels = options.units()};
  ASSIGN_OR_RETURN(const std::vector<int> tensors,
                   AddWeights({spec.out_channels, spec.in_channels},
                              options.bias() ? spec.out_channels : 0, builder));
  ASSIGN_OR_RETURN(input, InLayout(input, kRowMajor, builder));
  shape.back() = spec.out_channels;
  return builder.AddNodeWithOutput(std::make_shared<ConvLayer>(spec), {input}, tensors, shape);
}

}  // namespace lockstep
