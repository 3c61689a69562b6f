#include "nn/layers/cell.h"

namespace lockstep {

Layer::Traits CellLayer::traits() const {
  const auto steps = static_cast<double>(spec_.steps);
  return {.state_values = kStepwisePadding,
          .state_values_per_sample = StepwiseStateValues(spec_),
          .flops_per_sample = steps * spec_.from_input.flops() +
                              (has_h0_ ? steps : steps - 1) * spec_.from_state.flops(),
          .index_input = spec_.is_ragged ? LengthsInput() : -1};
}

void CellLayer::Forward(const Pass& pass) const {
  pass.kernels->Sequence(SpecFor(pass.batch),
                         Arrays(pass.inputs, pass.outputs, pass.tensors, pass.state));
}

void CellLayer::Backward(const Pass& pass) const {
  pass.kernels->SequenceBackward(
      SpecFor(pass.batch), Arrays(pass.inputs, pass.outputs, pass.tensors, pass.state),
      Arrays(pass.input_gradients, pass.output_gradients, pass.tensor_sums, {}));
}

SequenceSpec CellLayer::SpecFor(int64_t batch) const {
  SequenceSpec spec = spec_;
  spec.batch = batch;
  return spec;
}

SequenceArrays CellLayer::Arrays(const Pointers& inputs, const Pointers& outputs,
                                 const Pointers& tensors, DevicePtr state) const {
  return {.x = inputs[0],
          .h0 = has_h0_ ? inputs[1] : DevicePtr(),
          .c0 = has_c0_ ? inputs[LengthsInput() - 1] : DevicePtr(),
          .y = outputs[0],
          .last_h = outputs[1],
          .last_c = outputs.size() > 2 ? outputs[2] : DevicePtr(),
          .input_weights = tensors[0],
          .state_weights = tensors[1],
          .input_bias = tensors[2],
          .state_bias = tensors[3],
          .state = state,
          .lengths = spec_.is_ragged ? inputs[LengthsInput()] : DevicePtr()};
}

}  // namespace lockstep
