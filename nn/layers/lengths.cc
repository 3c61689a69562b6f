#include "nn/layers/lengths.h"

#include "nn/layers/layers.h"

namespace lockstep {
namespace {

// Its first input is the lengths.
class RaggedLayer : public Layer {
 public:
  explicit RaggedLayer(const Ragged& one_sample) : spec_(one_sample) {}

  Traits traits() const override { return {.index_input = 0}; }

 protected:
  Ragged SpecFor(const Pass& pass) const {
    return {pass.batch, spec_.steps, spec_.width, spec_.first_step, pass.inputs[0]};
  }

 private:
  const Ragged spec_;
};

// Further inputs: the values within a sample, and perhaps those beyond its end.
class ByLengthLayer : public RaggedLayer {
 public:
  using RaggedLayer::RaggedLayer;

  void Forward(const Pass& pass) const override {
    pass.kernels->ByLength(SpecFor(pass), pass.inputs[1],
                           pass.inputs.size() > 2 ? pass.inputs[2] : DevicePtr(), pass.outputs[0]);
  }

  void Backward(const Pass& pass) const override {
    const DevicePtr dy = pass.output_gradients[0];
    if (pass.input_gradients[1])
      pass.kernels->ByLength(SpecFor(pass), dy, {}, pass.input_gradients[1]);
    if (pass.inputs.size() > 2 && pass.input_gradients[2])
      pass.kernels->ByLength(SpecFor(pass), {}, dy, pass.input_gradients[2]);
  }
};

class LastStepLayer : public RaggedLayer {
 public:
  using RaggedLayer::RaggedLayer;

  void Forward(const Pass& pass) const override {
    pass.kernels->LastStep(SpecFor(pass), pass.inputs[1], pass.outputs[0]);
  }
  void Backward(const Pass& pass) const override {
    pass.kernels->LastStepBackward(SpecFor(pass), pass.output_gradients[0],
                                   pass.input_gradients[1]);
  }
};

}  // namespace

absl::StatusOr<Lengths> Lengths::Find(const std::string& name, int64_t steps,
                                      GraphBuilder& builder) {
  Lengths lengths;
  lengths.steps_ = steps;
  if (name.empty()) return lengths;
  ASSIGN_OR_RETURN(lengths.value_, InContext("lengths", builder.Find(name)));
  if (builder.value(*lengths.value_).size() != 1)
    return ShapeError(builder.value(*lengths.value_), "[], one number for each sample");
  RETURN_IF_ERROR(
      builder.UseAsIndices(*lengths.value_, steps + 1,
                           absl::StrCat("possible lengths (none to all ", steps, " steps)")));
  return lengths;
}

absl::StatusOr<int> Lengths::Mask(int sequence, GraphBuilder& builder) const {
  if (!value_) return sequence;
  const Value x = builder.value(sequence);
  return builder.AddNodeWithOutput(
      std::make_shared<ByLengthLayer>(Ragged{.steps = steps_, .width = x.size() / steps_}),
      {*value_, sequence}, {}, x.shape, x.channel_axis);
}

absl::StatusOr<int> Lengths::Hold(int64_t step, int before, int after,
                                  GraphBuilder& builder) const {
  if (!value_) return after;
  const Value x = builder.value(after);
  ASSIGN_OR_RETURN(before, InLayout(before, x.channel_axis, builder));
  return builder.AddNodeWithOutput(
      std::make_shared<ByLengthLayer>(Ragged{.steps = 1, .width = x.size(), .first_step = step}),
      {*value_, after, before}, {}, x.shape, x.channel_axis);
}

absl::Status Lengths::Publish(int sequence, const Value& step, GraphBuilder& builder) const {
  RETURN_IF_ERROR(builder.Publish(sequence, ".sequence"));
  const auto layer = std::make_shared<LastStepLayer>(Ragged{.steps = steps_, .width = step.size()});
  ASSIGN_OR_RETURN(const int last, value_
                                       ? builder.AddNodeWithOutput(layer, {*value_, sequence}, {},
                                                                   step.shape, step.channel_axis)
                                       : AddPart(sequence, steps_ - 1, step, builder));
  return builder.Publish(last, ".last");
}

}  // namespace lockstep
