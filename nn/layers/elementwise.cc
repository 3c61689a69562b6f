#include "base/random.h"
#include "base/text.h"
#include "nn/layers/layers.h"

namespace lockstep {
namespace {

class ActivationLayer : public Layer {
 public:
  explicit ActivationLayer(Activation kind) : kind_(kind) {}

  Traits traits() const override {
    return {.works_in_place = !SlopeNeedsInput(kind_),
            .backward_reads_output = !SlopeNeedsInput(kind_),
            .backward_inputs = SlopeNeedsInput(kind_) ? 1U : 0U,
            .role = kind_ == Activation::kRelu ? kRelu : kOther,
            .precision = kind_ == Activation::kRelu ? kEither : kFloatsOnly};
  }

  void Forward(const Pass& pass) const override {
    pass.kernels->Activate(kind_, pass.output_values, pass.inputs[0], pass.outputs[0]);
  }

  void Backward(const Pass& pass) const override {
    pass.kernels->ActivateBackward(kind_, pass.output_values,
                                   SlopeNeedsInput(kind_) ? pass.inputs[0] : pass.outputs[0],
                                   pass.output_gradients[0], pass.input_gradients[0]);
  }

 private:
  const Activation kind_;
};

class DropoutLayer : public Layer {
 public:
  DropoutLayer(float rate, int64_t size, uint64_t salt) : rate_(rate), size_(size), salt_(salt) {}

  Traits traits() const override { return {.works_in_place = true, .backward_inputs = 0}; }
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
  SumLayer(int64_t size, size_t terms) : size_(size), role_(terms == 2 ? kSumOfTwo : kOther) {}

  Traits traits() const override {
    return {.works_in_place = true, .backward_inputs = 0, .role = role_, .precision = kEither};
  }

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
  const Role role_;
};

class ProductLayer : public Layer {
 public:
  explicit ProductLayer(int64_t size) : size_(size) {}

  Traits traits() const override { return {}; }

  void Forward(const Pass& pass) const override {
    pass.kernels->Multiply(pass.batch * size_, pass.inputs[0], pass.inputs[1], pass.outputs[0]);
  }

  void Backward(const Pass& pass) const override {
    for (const int i : {0, 1}) {
      if (!pass.input_gradients[i]) continue;
      pass.kernels->Multiply(pass.batch * size_, pass.output_gradients[0], pass.inputs[1 - i],
                             pass.input_gradients[i]);
    }
  }

 private:
  const int64_t size_;
};

class SoftmaxLayer : public Layer {
 public:
  SoftmaxLayer(int64_t rows, int64_t width) : rows_(rows), width_(width) {}

  Traits traits() const override { return {.backward_reads_output = true, .backward_inputs = 0}; }

  void Forward(const Pass& pass) const override {
    pass.kernels->Softmax(pass.batch * rows_, width_, pass.inputs[0], pass.outputs[0]);
  }

  void Backward(const Pass& pass) const override {
    pass.kernels->SoftmaxBackward(pass.batch * rows_, width_, pass.outputs[0],
                                  pass.output_gradients[0], pass.input_gradients[0]);
  }

 private:
  const int64_t rows_;
  const int64_t width_;
};

}  // namespace

absl::StatusOr<int> AddActivation(Activation kind, int input, GraphBuilder& builder) {
  const Value x = builder.value(input);
  return builder.AddNodeWithOutput(std::make_shared<ActivationLayer>(kind), {input}, {}, x.shape,
                                   x.channel_axis);
}

absl::StatusOr<int> AddDropout(const proto::Layer::Dropout& options, int input,
                               GraphBuilder& builder) {
  if (!options.has_rate() || !(options.rate() >= 0 && options.rate() <= 0.9999)) {
    return BadInput("it needs a rate of at least 0 and below 1",
                    options.has_rate() ? ", not " + NumberText(options.rate()) : "");
  }
  const Value x = builder.value(input);
  const Random random = Random().For("dropout").For(builder.layer_name());
  const uint64_t salt = (builder.step() ? random.For(*builder.step()) : random).key();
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
  return builder.AddNodeWithOutput(std::make_shared<SumLayer>(first.size(), terms.size()), terms,
                                   {}, first.shape, first.channel_axis);
}

absl::StatusOr<int> AddProduct(const std::vector<int>& inputs, GraphBuilder& builder) {
  const Value whole =
      builder.value(std::ranges::max(inputs, {}, [&](int id) { return builder.value(id).size(); }));
  std::optional<int> product;
  for (int factor : inputs) {
    if (const Value x = builder.value(factor); x.shape != whole.shape) {
      if (x.shape.empty() || whole.shape.empty() || x.shape[0] != whole.shape[0] ||
          x.size() != x.shape[0])
        return ShapeError(x, absl::StrCat(ShapeText(whole.shape), ", like ", Quoted(whole.name),
                                          ", or one value for each place on that first axis"));
      // PyTorch would take such a factor along the last axis.
      if (x.shape.size() == 1 && whole.channel_axis != 0 && whole.shape.back() == x.size() &&
          x.size() > 1)
        return BadInput(Quoted(x.name), " fits both the first and the last axis of ",
                        Quoted(whole.name), "; for the first, reshape it to [", x.size(), ", 1]");
      ASSIGN_OR_RETURN(factor, AddSpread(factor, whole.shape, builder));
    }
    ASSIGN_OR_RETURN(factor, InLayout(factor, whole.channel_axis, builder));
    ASSIGN_OR_RETURN(
        product, !product ? factor
                          : builder.AddNodeWithOutput(std::make_shared<ProductLayer>(whole.size()),
                                                      {*product, factor}, {}, whole.shape,
                                                      whole.channel_axis));
  }
  return *product;
}

absl::StatusOr<int> AddSoftmax(const proto::Layer::Softmax& options, int input,
                               GraphBuilder& builder) {
  const Value x = builder.value(input);
  ASSIGN_OR_RETURN(const int axis, AxisOf(x, options.axis()));
  ASSIGN_OR_RETURN(input, InLayout(input, axis, builder));
  return builder.AddNodeWithOutput(
      std::make_shared<SoftmaxLayer>(x.size() / x.shape[axis], x.shape[axis]), {input}, {}, x.shape,
      axis + 1 == std::ssize(x.shape) ? kRowMajor : axis);
}

}  // namespace lockstep
