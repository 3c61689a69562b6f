// Layers that repeat or interpolate values.

#include "nn/layers/layers.h"
#include "nn/layers/window.h"

namespace lockstep {
namespace {

class StretchLayer : public Layer {
 public:
  explicit StretchLayer(const StretchSpec& one_sample) : spec_(one_sample) {}

  Traits traits() const override { return {.backward_inputs = 0}; }
  void Forward(const Pass& pass) const override {
    pass.kernels->Stretch(SpecFor(pass), pass.inputs[0], pass.outputs[0]);
  }
  void Backward(const Pass& pass) const override {
    pass.kernels->StretchBackward(SpecFor(pass), pass.output_gradients[0], pass.input_gradients[0]);
  }

 private:
  StretchSpec SpecFor(const Pass& pass) const {
    StretchSpec spec = spec_;
    spec.outer *= pass.batch;
    return spec;
  }

  const StretchSpec spec_;
};

}  // namespace

absl::StatusOr<int> AddUpsample(const proto::Layer::Upsample& options, int input,
                                GraphBuilder& builder) {
  const Value x = builder.value(input);
  ASSIGN_OR_RETURN(const size_t axes, SpatialAxes(x.shape, x));
  if (options.factor().empty()) return BadInput("it needs a factor");
  Dims factors = kOnes;
  RETURN_IF_ERROR(SpreadSetting("factor", options.factor(), axes, 1, factors));
  ASSIGN_OR_RETURN(input, InLayout(input, 0, builder));
  Shape shape = x.shape;
  for (size_t axis = 1; axis <= axes; ++axis) {
    const StretchSpec spec = {.outer = NumValues(std::span(shape).subspan(1, axis - 1)),
                              .length = shape[axis],
                              .inner = NumValues(std::span(shape).subspan(axis + 1)) * shape[0],
                              .factor = factors[2 - axes + axis],
                              .is_linear = options.mode() == proto::Layer::Upsample::linear};
    shape[axis] = spec.new_length();
    ASSIGN_OR_RETURN(input, builder.AddNodeWithOutput(std::make_shared<StretchLayer>(spec), {input},
                                                      {}, shape, 0));
  }
  return input;
}

absl::StatusOr<int> AddSpread(int input, const Shape& shape, GraphBuilder& builder) {
  const StretchSpec spec = {.inner = shape[0], .factor = NumValues(shape) / shape[0]};
  return builder.AddNodeWithOutput(std::make_shared<StretchLayer>(spec), {input}, {}, shape, 0);
}

}  // namespace lockstep
