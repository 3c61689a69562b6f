#include "base/random.h"
#include "base/text.h"
#include "nn/layers/layers.h"

namespace lockstep {
namespace {

class ActivationLayer : public Layer {
 public:
  ActivationLayer(Activation kind, int64_t size) : kind_(kind), size_(size) {}

  Traits traits() const override { return {.works_in_place = true, .backward_reads_output = true}; }

  void Forward(const Pass& pass) const override {
    pass.kernels->Activate(kind_, pass.batch * size_, pass.inputs[0], pass.outputs[0]);
  }

  void Backward(const Pass& pass) const override {
    pass.kernels->ActivateBackward(kind_, pass.batch * size_, pass.outputs[0],
                                   pass.output_gradients[0], pass.input_gradients[0]);
  }

 private:
  const Activation kind_;
  const int64_t size_;
};

class DropoutLayer : public Layer {
 public:
  DropoutLayer(float rate, int64_t size, uint64_t salt) : rate_(rate), size_(size), salt_(salt) {}

  Traits traits() const override { return {.works_in_place = true}; }
  void Forward(const Pass& pass) const override { Apply(pass, pass.inputs[0], pass.outputs[0]); }
  void Backward(const Pass& pass) const override {
    Apply(pass, pass.output_gradients[0], pass.input_gradients[0]);
  }

 private:
  void Apply(const Pass& pass, DevicePtr from, DevicePtr to) const {
    if (pass.training && rate_ > 0) {
      pass.kernels->Dropout({pass.batch, size_, pass.keys, salt_}, rate_, from, to);
    } else {
      pass.kernels->Copy(pass.batch * size_, from, to);
    }
  }

  const float rate_;
  const int64_t size_;
  const uint64_t salt_;
};

class SumLayer : public Layer {
 public:
  explicit SumLayer(int64_t size) : size_(size) {}

  Traits traits() const override { return {.works_in_place = true}; }

  void Forward(const Pass& pass) const override {
    for (size_t i = 1; i < pass.inputs.size(); ++i) {
      pass.kernels->Add(pass.batch * size_, i == 1 ? pass.inputs[0] : pass.outputs[0],
                        pass.inputs[i], pass.outputs[0]);
    }
  }

  void Backward(const Pass& pass) const override {
    for (const DevicePtr gradient : pass.input_gradients) {
      if (gradient) pass.kernels->Copy(pass.batch * size_, pass.output_gradients[0], gradient);
    }
  }

 private:
  const int64_t size_;
};

}  // namespace

absl::StatusOr<int> AddActivation(Activation kind, int input, GraphBuilder& builder) {
  const Value x = builder.value(input);
  return builder.AddNodeWithOutput(std::make_shared<ActivationLayer>(kind, x.size()), {input}, {},
                                   x.shape, x.channel_axis);
}

absl::StatusOr<int> AddDropout(const proto::Layer::Dropout& options, int input,
                               GraphBuilder& builder) {
  if (!options.has_rate() || !(options.rate() >= 0 && options.rate() <= 0.9999)) {
    return BadInput("it needs a rate of at least 0 and below 1",
                    options.has_rate() ? ", not " + NumberText(options.rate()) : "");
  }
  const Value x = builder.value(input);
  const uint64_t salt = Random().For("dropout").For(builder.layer_name()).key();
  return builder.AddNodeWithOutput(std::make_shared<DropoutLayer>(options.rate(), x.size(), salt),
                                   {input}, {}, x.shape, x.channel_axis);
}

absl::StatusOr<int> AddSum(const std::vector<int>& inputs, GraphBuilder& builder) {
  const Value first = builder.value(inputs[0]);
  std::vector<int> terms;
  for (const int input : inputs) {
    if (builder.value(input).shape != first.shape) {
      return ShapeError(builder.value(input),
                        absl::StrCat(ShapeText(first.shape), ", like ", Quoted(first.name)));
    }
    ASSIGN_OR_RETURN(terms.emplace_back(), InLayout(input, first.channel_axis, builder));
  }
  return builder.AddNodeWithOutput(std::make_shared<SumLayer>(first.size()), terms, {}, first.shape,
                                   first.channel_axis);
}

}  // namespace lockstep
