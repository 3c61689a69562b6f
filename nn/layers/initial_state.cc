#include "nn/layers/initial_state.h"

#include "base/random.h"
#include "nn/layers/layers.h"

namespace lockstep {
namespace {

class RandomStateLayer : public Layer {
 public:
  RandomStateLayer(int64_t size, uint64_t salt) : size_(size), salt_(salt) {}

  Traits traits() const override { return {}; }
  void Forward(const Pass& pass) const override {
    pass.kernels->RandomNormal({pass.batch, size_, pass.keys, salt_}, pass.outputs[0]);
  }
  void Backward(const Pass& /*pass*/) const override {}

 private:
  const int64_t size_;
  const uint64_t salt_;
};

// Gives every sample a copy of its one tensor.
class ParameterLayer : public Layer {
 public:
  explicit ParameterLayer(int64_t size) : size_(size) {}

  Traits traits() const override { return {}; }
  void Forward(const Pass& pass) const override {
    pass.kernels->CopyRows(pass.batch, size_, pass.tensors[0], 0, pass.outputs[0], size_);
  }
  void Backward(const Pass& pass) const override {
    pass.kernels->SumRows(pass.batch, size_, pass.output_gradients[0], pass.tensor_sums[0]);
  }

 private:
  const int64_t size_;
};

absl::StatusOr<int> AddSource(const std::string& name, const std::string& source,
                              const Value& state, GraphBuilder& builder) {
  if (source == "random") {
    const uint64_t salt = Random().For(name).For(builder.layer_name()).key();
    return builder.AddNodeWithOutput(std::make_shared<RandomStateLayer>(state.size(), salt), {}, {},
                                     state.shape);
  }
  if (source == "learned") {
    ASSIGN_OR_RETURN(const int tensor, builder.AddTensor(name, state.shape, {}));
    return builder.AddNodeWithOutput(std::make_shared<ParameterLayer>(state.size()), {}, {tensor},
                                     state.shape);
  }
  ASSIGN_OR_RETURN(const int given, builder.Find(source));
  const Value value = builder.value(given);
  if (value.shape == state.shape) return given;
  // An embedding's row is flat.
  const Shape sizes = WithoutOnes(value.shape);
  if (value.size() == state.size() && (sizes.size() <= 1 || sizes == WithoutOnes(state.shape)))
    return AddReshape(state.shape, given, builder);
  return ShapeError(value, ShapeText(state.shape) + " for each sample");
}

}  // namespace

absl::StatusOr<int> AddParameter(const proto::Layer::Parameter& options, GraphBuilder& builder) {
  const Shape shape(options.shape().begin(), options.shape().end());
  if (shape.empty() || !(std::abs(options.value()) <= 1e30))
    return BadInput("it needs a shape, and a finite value");
  proto::TensorSpec spec;
  spec.set_constant(static_cast<float>(options.value()));
  ASSIGN_OR_RETURN(const int tensor, builder.AddTensor("weight", shape, spec));
  return builder.AddNodeWithOutput(std::make_shared<ParameterLayer>(NumValues(shape)), {}, {tensor},
                                   shape);
}

absl::StatusOr<std::optional<int>> AddInitialState(const std::string& name,
                                                   const std::string& source, const Value& state,
                                                   GraphBuilder& builder) {
  if (source == "zero" || builder.IsAbsent(source)) return std::nullopt;
  if (!CheckedNumValues(state.shape, GraphBuilder::kMaxValues))
    return BadInput("its state, ", ShapeText(state.shape), ", is too large");
  ASSIGN_OR_RETURN(const int value, InContext(name, AddSource(name, source, state, builder)));
  ASSIGN_OR_RETURN(const int laid_out, InLayout(value, state.channel_axis, builder));
  return laid_out;
}

}  // namespace lockstep
