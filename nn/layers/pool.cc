#include "nn/layers/layers.h"
#include "nn/layers/window.h"

namespace lockstep {
namespace {

class PoolLayer : public Layer {
 public:
  explicit PoolLayer(const PoolSpec& one_sample) : spec_(one_sample) {}

  Traits traits() const override {
    return {.state_values_per_sample = spec_.kind == PoolSpec::kMax ? spec_.output_values() : 0,
            .backward_reads_output = true,
            .role = spec_.kind == PoolSpec::kMax ? kMaxPool : kOther,
            .precision = kEither};
  }

  void Forward(const Pass& pass) const override {
    pass.kernels->Pool(SpecFor(pass), {pass.inputs[0], pass.outputs[0], pass.state});
  }

  void Backward(const Pass& pass) const override {
    pass.kernels->PoolBackward(SpecFor(pass), {pass.inputs[0], pass.outputs[0], pass.state},
                               pass.output_gradients[0], pass.input_gradients[0]);
  }

 private:
  PoolSpec SpecFor(const Pass& pass) const {
    return {spec_.kind, pass.batch, spec_.channels, spec_.window};
  }

  const PoolSpec spec_;
};

}  // namespace

absl::StatusOr<int> AddPool(PoolSpec::Kind kind, const proto::Layer::Pool& options, int input,
                            GraphBuilder& builder) {
  const Value x = builder.value(input);
  ASSIGN_OR_RETURN(const Window window,
                   MakeWindow({options.kernel(),
                               options.stride().empty() ? options.kernel() : options.stride(),
                               options.padding(),
                               {}},
                              x.shape, x));
  for (int i = 0; i < 3; ++i)
    RETURN_IF_ERROR(CheckRange("padding", window.padding[i], 0, window.kernel[i] / 2));
  ASSIGN_OR_RETURN(input, InLayout(input, 0, builder));
  return builder.AddNodeWithOutput(
      std::make_shared<PoolLayer>(PoolSpec{kind, 1, x.shape[0], window}), {input}, {},
      WithAxes({x.shape[0]}, window.output(), x.shape.size() - 1), 0);
}

absl::StatusOr<int> AddGlobalPool(PoolSpec::Kind kind, int input, GraphBuilder& builder) {
  const Value x = builder.value(input);
  const std::span<const int64_t> positions = std::span(x.shape).subspan(x.shape.empty() ? 0 : 1);
  ASSIGN_OR_RETURN(const Window window, MakeWindow({.kernel = positions}, x.shape, x));
  ASSIGN_OR_RETURN(input, InLayout(input, 0, builder));
  return builder.AddNodeWithOutput(
      std::make_shared<PoolLayer>(PoolSpec{kind, 1, x.shape[0], window}), {input}, {},
      {x.shape[0]});
}

}  // namespace lockstep
