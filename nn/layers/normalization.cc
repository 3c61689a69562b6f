#include "base/text.h"
#include "nn/layers/layers.h"
#include "nn/layers/normalized_conv.h"

namespace lockstep {
namespace {

// Tensors: running mean, running variance, shift, and perhaps scale. A second input is added to the
// result.
class BatchNormLayer : public Layer {
 public:
  BatchNormLayer(const Normalization& sizes, bool needs_input_gradient)
      : sizes_(sizes), needs_input_gradient_(needs_input_gradient) {}

  Traits traits() const override {
    return {
        .state_values = kStateRows * RowValues(),
        .state_values_per_sample = needs_input_gradient_ ? 0 : sizes_.positions * sizes_.channels,
        .backward_reads_output = adds_ && rectifies_,
        .couples_samples = true,
        .backward_inputs = 1,
        .can_redo = true,
        .precision = kEither};
  }

  std::shared_ptr<const Layer> FollowedBy(Role next) const override {
    if (rectifies_ || (adds_ && next == kSumOfTwo)) return nullptr;
    auto joint = std::make_shared<BatchNormLayer>(*this);
    (next == kSumOfTwo ? joint->adds_ : joint->rectifies_) = true;
    return joint;
  }

  std::shared_ptr<const Layer> After(const ConvSpec& conv, bool has_bias) const override {
    if (conv.out_channels != sizes_.channels) return nullptr;
    Normalization norm = sizes_;
    norm.rectifies = rectifies_;
    return std::make_shared<NormalizedConvLayer>(conv, has_bias, norm);
  }

  void Forward(const Pass& pass) const override {
    Normalization norm = Arguments(pass);
    if (pass.tensors.size() <= kScale) pass.kernels->Fill(norm.channels, 1, norm.scale);
    if (!pass.training) {
      norm.mean = pass.tensors[kMean];
      norm.variance = pass.tensors[kVariance];
    }
    pass.kernels->BatchNorm(norm, pass.training, pass.outputs[0]);
  }

  void Redo(const Pass& pass) const override {
    pass.kernels->BatchNorm(Arguments(pass), /*training=*/false, pass.outputs[0]);
  }

  void Backward(const Pass& pass) const override {
    const Normalization norm = Arguments(pass);
    pass.kernels->BatchNormBackward(
        norm, {.dy = pass.output_gradients[0],
               .dx = needs_input_gradient_ ? pass.input_gradients[0]
                                           : State(pass, kStateRows).Holding(norm.x.is_bfloat16()),
               .dscale = pass.tensors.size() > kScale ? pass.tensor_sums[kScale]
                                                      : State(pass, kUnusedGradient),
               .dshift = pass.tensor_sums[kShift],
               .y = adds_ && rectifies_ ? pass.outputs[0] : DevicePtr(),
               .daddend = adds_ ? pass.input_gradients[1] : DevicePtr()});
    pass.kernels->SumStatistics(norm, pass.tensor_sums[kMean], pass.tensor_sums[kVariance]);
  }

 private:
  // Numbers of tensors, and of rows of the state.
  enum : uint8_t {
    kMean,
    kVariance,
    kShift,
    kScale,
    kUnusedGradient = kShift,
    kStateRows = kScale + 1
  };

  int64_t RowValues() const { return RoundUp(sizes_.channels, kArrayAlignValues); }
  DevicePtr State(const Pass& pass, int64_t row) const { return pass.state + row * RowValues(); }

  Normalization Arguments(const Pass& pass) const {
    return {pass.batch,
            sizes_.positions,
            sizes_.channels,
            sizes_.epsilon,
            pass.inputs[0],
            pass.tensors.size() > kScale ? pass.tensors[kScale] : State(pass, kScale),
            pass.tensors[kShift],
            State(pass, kMean),
            State(pass, kVariance),
            adds_ ? pass.inputs[1] : DevicePtr(),
            rectifies_};
  }

  const Normalization sizes_;
  const bool needs_input_gradient_;  // If not, the kernel writes it into the state.
  bool adds_ = false;
  bool rectifies_ = false;
};

// Tensors: scale, shift.
class LayerNormLayer : public Layer {
 public:
  LayerNormLayer(const Normalization& sizes, bool needs_input_gradient)
      : sizes_(sizes), needs_input_gradient_(needs_input_gradient) {}

  Traits traits() const override {
    return {.state_values_per_sample =
                sizes_.positions * (needs_input_gradient_ ? 2 : 2 + sizes_.channels)};
  }

  void Forward(const Pass& pass) const override {
    pass.kernels->LayerNorm(Arguments(pass), pass.outputs[0]);
  }

  void Backward(const Pass& pass) const override {
    const Normalization norm = Arguments(pass);
    pass.kernels->LayerNormBackward(
        norm, {pass.output_gradients[0],
               needs_input_gradient_ ? pass.input_gradients[0] : pass.state + 2 * norm.rows(),
               pass.tensor_sums[0], pass.tensor_sums[1]});
  }

 private:
  Normalization Arguments(const Pass& pass) const {
    return {pass.batch,      sizes_.positions, sizes_.channels,
            sizes_.epsilon,  pass.inputs[0],   pass.tensors[0],
            pass.tensors[1], pass.state,       pass.state + pass.batch * sizes_.positions};
  }

  const Normalization sizes_;
  const bool needs_input_gradient_;
};

// A BatchNorm whose statistics are frozen; or without any, a scale and a shift for each channel.
// Tensors: perhaps mean and variance; shift; perhaps scale.
class ChannelScaleLayer : public Layer {
 public:
  ChannelScaleLayer(const Normalization& sizes, bool has_statistics)
      : sizes_(sizes), shift_(has_statistics ? 2 : 0) {}

  Traits traits() const override {
    return {.state_values = 2 * RowValues(),
            .state_values_per_sample = sizes_.positions * sizes_.channels};
  }

  void Forward(const Pass& pass) const override {
    pass.kernels->Fill(sizes_.channels, 1, Ones(pass));
    pass.kernels->BatchNorm(Arguments(pass), /*training=*/false, pass.outputs[0]);
  }

  void Backward(const Pass& pass) const override {
    const DevicePtr dy = pass.output_gradients[0];
    Normalization back = Arguments(pass);
    back.x = dy;
    back.mean = back.shift = Zeros(pass);
    if (pass.input_gradients[0])
      pass.kernels->BatchNorm(back, /*training=*/false, pass.input_gradients[0]);
    if (pass.is_frozen) return;
    pass.kernels->SumRows(back.rows(), back.channels, dy, pass.tensor_sums[shift_]);
    if (!HasScale(pass)) return;
    Normalization unscaled = Arguments(pass);
    unscaled.scale = Ones(pass);
    unscaled.shift = Zeros(pass);
    const DevicePtr terms = pass.state + 2 * RowValues();
    pass.kernels->BatchNorm(unscaled, /*training=*/false, terms);
    pass.kernels->Multiply(back.rows() * back.channels, terms, dy, terms);
    pass.kernels->SumRows(back.rows(), back.channels, terms, pass.tensor_sums[shift_ + 1]);
  }

 private:
  int64_t RowValues() const { return RoundUp(sizes_.channels, kArrayAlignValues); }
  static DevicePtr Zeros(const Pass& pass) { return pass.state; }  // Nothing writes there.
  DevicePtr Ones(const Pass& pass) const { return pass.state + RowValues(); }
  bool HasScale(const Pass& pass) const { return pass.tensors.size() > shift_ + 1; }

  Normalization Arguments(const Pass& pass) const {
    return {pass.batch,
            sizes_.positions,
            sizes_.channels,
            sizes_.epsilon,
            pass.inputs[0],
            HasScale(pass) ? pass.tensors[shift_ + 1] : Ones(pass),
            pass.tensors[shift_],
            shift_ > 0 ? pass.tensors[0] : Zeros(pass),
            shift_ > 0 ? pass.tensors[1] : Ones(pass)};
  }

  const Normalization sizes_;
  const size_t shift_;  // Its place among the tensors.
};

// A LayerNorm without tensors.
class StandardizeLayer : public Layer {
 public:
  explicit StandardizeLayer(const Normalization& sizes) : sizes_(sizes) {}

  Traits traits() const override {
    return {.state_values = kRows * RowValues(), .state_values_per_sample = 2 * sizes_.positions};
  }

  void Forward(const Pass& pass) const override {
    pass.kernels->Fill(sizes_.channels, 1, Row(pass, kOnesRow));
    pass.kernels->LayerNorm(Arguments(pass), pass.outputs[0]);
  }

  void Backward(const Pass& pass) const override {
    pass.kernels->LayerNormBackward(Arguments(pass),
                                    {pass.output_gradients[0], pass.input_gradients[0],
                                     Row(pass, kUnusedScale), Row(pass, kUnusedShift)});
  }

 private:
  enum : uint8_t { kZerosRow, kOnesRow, kUnusedScale, kUnusedShift, kRows };

  int64_t RowValues() const { return RoundUp(sizes_.channels, kArrayAlignValues); }
  DevicePtr Row(const Pass& pass, int64_t row) const { return pass.state + row * RowValues(); }

  Normalization Arguments(const Pass& pass) const {
    return {
        pass.batch,           sizes_.positions, sizes_.channels,
        sizes_.epsilon,       pass.inputs[0],   Row(pass, kOnesRow),
        Row(pass, kZerosRow), Row(pass, kRows), Row(pass, kRows) + pass.batch * sizes_.positions};
  }

  const Normalization sizes_;
};

proto::TensorSpec Constant(float value) {
  proto::TensorSpec spec;
  spec.set_constant(value);
  return spec;
}

absl::StatusOr<Normalization> Sizes(const Value& x, int64_t channels, double epsilon) {
  if (!(epsilon >= 1e-30 && epsilon <= 1))
    return BadInput("epsilon must be above 0 and at most 1, not ", NumberText(epsilon));
  return Normalization{.positions = x.size() / channels,
                       .channels = channels,
                       .epsilon = static_cast<float>(epsilon)};
}

}  // namespace

absl::StatusOr<int> AddBatchNorm(const proto::Layer::BatchNorm& options, int input,
                                 GraphBuilder& builder) {
  const Value x = builder.value(input);
  if (x.shape.empty()) return ShapeError(x, "[channels, ...]");
  if (!(options.momentum() >= 0 && options.momentum() <= 1))
    return BadInput("momentum must be from 0 to 1, not ", NumberText(options.momentum()));
  ASSIGN_OR_RETURN(const Normalization sizes, Sizes(x, x.shape[0], options.epsilon()));
  std::vector<int> tensors;
  for (const auto& [name, value] :
       {std::pair("running_mean", 0.0F), std::pair("running_var", 1.0F)}) {
    proto::TensorSpec statistic = Constant(value);
    statistic.set_kind(proto::TensorSpec::STATISTIC);
    statistic.set_momentum(static_cast<float>(options.momentum()));
    ASSIGN_OR_RETURN(tensors.emplace_back(), builder.AddTensor(name, {sizes.channels}, statistic));
  }
  ASSIGN_OR_RETURN(tensors.emplace_back(),
                   builder.AddTensor("bias", {sizes.channels}, Constant(0)));
  if (options.scale()) {
    ASSIGN_OR_RETURN(tensors.emplace_back(),
                     builder.AddTensor("weight", {sizes.channels}, Constant(1)));
  }
  ASSIGN_OR_RETURN(input, InLayout(input, 0, builder));
  const bool is_fixed = builder.graph().tensors[tensors[0]].is_frozen();
  if (is_fixed != builder.graph().tensors[tensors[1]].is_frozen())
    return BadInput("--freeze must name both of its running statistics, or neither");
  if (is_fixed)
    return builder.AddNodeWithOutput(
        std::make_shared<ChannelScaleLayer>(sizes, /*has_statistics=*/true), {input}, tensors,
        x.shape, 0);
  return builder.AddNodeWithOutput(std::make_shared<BatchNormLayer>(sizes, x.needs_gradient),
                                   {input}, tensors, x.shape, 0);
}

absl::StatusOr<int> AddLayerNorm(const proto::Layer::LayerNorm& options, int input,
                                 GraphBuilder& builder) {
  const Value x = builder.value(input);
  RETURN_IF_ERROR(CheckRange("axes", options.axes(), 1));
  if (options.axes() > std::ssize(x.shape))
    return ShapeError(x, absl::StrCat("of ", options.axes(), " axes or more"));
  const Shape together(x.shape.end() - options.axes(), x.shape.end());
  ASSIGN_OR_RETURN(const Normalization sizes, Sizes(x, NumValues(together), options.epsilon()));
  ASSIGN_OR_RETURN(const int scale, builder.AddTensor("weight", together, Constant(1)));
  ASSIGN_OR_RETURN(const int shift, builder.AddTensor("bias", together, Constant(0)));
  ASSIGN_OR_RETURN(input, InLayout(input, kRowMajor, builder));
  return builder.AddNodeWithOutput(std::make_shared<LayerNormLayer>(sizes, x.needs_gradient),
                                   {input}, {scale, shift}, x.shape);
}

absl::StatusOr<int> AddGroupNorm(const proto::Layer::GroupNorm& options, int input,
                                 GraphBuilder& builder) {
  const Value x = builder.value(input);
  RETURN_IF_ERROR(CheckRange("groups", options.groups(), 1));
  if (x.shape.empty() || x.shape[0] % options.groups() != 0)
    return ShapeError(
        x, absl::StrCat("[channels, ...] with a multiple of ", options.groups(), " channels"));
  ASSIGN_OR_RETURN(const Normalization groups,
                   Sizes(x, x.size() / options.groups(), options.epsilon()));
  ASSIGN_OR_RETURN(input, InLayout(input, kRowMajor, builder));
  ASSIGN_OR_RETURN(input, builder.AddNodeWithOutput(std::make_shared<StandardizeLayer>(groups),
                                                    {input}, {}, x.shape));
  ASSIGN_OR_RETURN(input, InLayout(input, 0, builder));
  ASSIGN_OR_RETURN(const int shift, builder.AddTensor("bias", {x.shape[0]}, Constant(0)));
  ASSIGN_OR_RETURN(const int scale, builder.AddTensor("weight", {x.shape[0]}, Constant(1)));
  const Normalization channels = {.positions = x.size() / x.shape[0], .channels = x.shape[0]};
  return builder.AddNodeWithOutput(
      std::make_shared<ChannelScaleLayer>(channels, /*has_statistics=*/false), {input},
      {shift, scale}, x.shape, 0);
}

}  // namespace lockstep
