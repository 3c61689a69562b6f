#include "nn/layers/cell.h"

#include <utility>

namespace lockstep {
namespace {

enum Tensor : uint8_t { kInputWeights, kStateWeights, kInputBias, kStateBias };
enum Output : uint8_t { kSequence, kLastH, kLastC };

ConvSpec Times(ConvSpec spec, int64_t count) {
  spec.batch *= count;
  return spec;
}

void CopyOrZero(Kernels& kernels, int64_t count, DevicePtr from, DevicePtr to) {
  from ? kernels.Copy(count, from, to) : kernels.Fill(count, 0, to);
}

}  // namespace

// The layer's state. Its arrays have time first, so that a step's rows lie together, and the
// products with the input, and all weight gradients, are each one call over the whole sequence.
struct CellLayer::Memory {
  Memory(const Sizes& sizes, int64_t batch, DevicePtr start)
      : x_step(batch * sizes.from_input.input_values()),
        h_step(batch * sizes.from_state.input_values()),
        gates_step(batch * sizes.from_state.output_values()) {
    const auto take = [&](int64_t count) { return start + std::exchange(values, values + count); };
    const bool is_lstm = sizes.kind == CellStep::kLstm;
    x = take(sizes.steps * x_step);
    gates = take(sizes.steps * gates_step);
    state_gates = take((is_lstm ? 1 : sizes.steps) * gates_step);
    // There is a place for h0 beside the first step's h, so that all h_before lie together too.
    h = take((sizes.steps + 1) * h_step) + (sizes.reverse ? 0 : h_step);
    h_before = h + (sizes.reverse ? h_step : -h_step);
    c = take(is_lstm ? sizes.steps * h_step : 0);
    sequence_gradient = take(sizes.steps * h_step);
    dh = take(h_step);
    carry = take(h_step);
  }

  const int64_t x_step;
  const int64_t h_step;
  const int64_t gates_step;
  int64_t values = 0;
  DevicePtr x, gates, state_gates, h, h_before, c, sequence_gradient, dh, carry;
};

Layer::Traits CellLayer::traits() const {
  const auto steps = static_cast<double>(sizes_.steps);
  return {.state_values_per_sample = Memory(sizes_, 1, DevicePtr()).values,
          .flops_per_sample = steps * sizes_.from_input.flops() +
                              (sizes_.has_h0 ? steps : steps - 1) * sizes_.from_state.flops()};
}

CellStep CellLayer::Step(const Pass& pass, const Memory& memory, int64_t n) const {
  const int64_t t = TimeOf(n);
  const bool is_lstm = sizes_.kind == CellStep::kLstm;
  const DevicePtr c0 = sizes_.has_c0 ? pass.inputs.back() : DevicePtr();
  return {.kind = sizes_.kind,
          .activation = sizes_.activation,
          .rows = memory.h_step / sizes_.from_state.in_channels,
          .hidden = sizes_.from_state.in_channels,
          .gates = memory.gates + t * memory.gates_step,
          .state_gates = memory.state_gates + (is_lstm ? 0 : t * memory.gates_step),
          .state_bias = pass.tensors[kStateBias],
          .h_before = n > 0 || sizes_.has_h0 ? memory.h_before + t * memory.h_step : DevicePtr(),
          .c_before = n > 0 && is_lstm ? memory.c + TimeOf(n - 1) * memory.h_step : c0,
          .h = memory.h + t * memory.h_step,
          .c = is_lstm ? memory.c + t * memory.h_step : DevicePtr()};
}

void CellLayer::Forward(const Pass& pass) const {
  Kernels& kernels = *pass.kernels;
  const Memory memory(sizes_, pass.batch, pass.state);
  kernels.Transpose(1, pass.batch, sizes_.steps, memory.x_step / pass.batch, pass.inputs[0],
                    memory.x);
  kernels.Conv(Times(sizes_.from_input, sizes_.steps * pass.batch), memory.x,
               pass.tensors[kInputWeights], pass.tensors[kInputBias], memory.gates);
  if (sizes_.has_h0) kernels.Copy(memory.h_step, pass.inputs[1], Step(pass, memory, 0).h_before);
  for (int64_t n = 0; n < sizes_.steps; ++n) {
    const CellStep step = Step(pass, memory, n);
    // The product with a state of zeros is skipped.
    if (step.h_before)
      kernels.Conv(Times(sizes_.from_state, pass.batch), step.h_before, pass.tensors[kStateWeights],
                   {}, step.state_gates);
    kernels.Cell(step);
  }
  kernels.Transpose(1, sizes_.steps, pass.batch, memory.h_step / pass.batch, memory.h,
                    pass.outputs[kSequence]);
  const CellStep last = Step(pass, memory, sizes_.steps - 1);
  kernels.Copy(memory.h_step, last.h, pass.outputs[kLastH]);
  if (last.c) kernels.Copy(memory.h_step, last.c, pass.outputs[kLastC]);
}

void CellLayer::Backward(const Pass& pass) const {
  Kernels& kernels = *pass.kernels;
  const Memory memory(sizes_, pass.batch, pass.state);
  BackwardThroughTime(pass, memory);
  const ConvSpec all_steps = Times(sizes_.from_input, sizes_.steps * pass.batch);
  kernels.ConvBackwardWeights(all_steps, memory.x, memory.gates, pass.tensor_sums[kInputWeights],
                              pass.tensor_sums[kInputBias]);
  StateWeightGradients(pass, memory);
  if (!pass.input_gradients[0]) return;
  kernels.ConvBackwardData(all_steps, memory.gates, pass.tensors[kInputWeights], memory.x);
  kernels.Transpose(1, sizes_.steps, pass.batch, memory.x_step / pass.batch, memory.x,
                    pass.input_gradients[0]);
}

// Leaves the gradients of the two products in place of the gates.
void CellLayer::BackwardThroughTime(const Pass& pass, const Memory& memory) const {
  Kernels& kernels = *pass.kernels;
  const bool is_lstm = sizes_.kind == CellStep::kLstm;
  const DevicePtr sequence = pass.output_gradients[kSequence];
  const DevicePtr dh0 = sizes_.has_h0 ? pass.input_gradients[1] : DevicePtr();
  if (sequence)
    kernels.Transpose(1, pass.batch, sizes_.steps, memory.h_step / pass.batch, sequence,
                      memory.sequence_gradient);
  CopyOrZero(kernels, memory.h_step, pass.output_gradients[kLastH], memory.dh);
  if (is_lstm) CopyOrZero(kernels, memory.h_step, pass.output_gradients[kLastC], memory.carry);
  for (int64_t n = sizes_.steps - 1; n >= 0; --n) {
    const CellStep step = Step(pass, memory, n);
    if (sequence)
      kernels.Add(memory.h_step, memory.dh, memory.sequence_gradient + TimeOf(n) * memory.h_step,
                  memory.dh);
    kernels.CellBackward(step, memory.dh, memory.carry);
    const DevicePtr before = n > 0 ? memory.dh : dh0;
    if (!before) break;
    kernels.ConvBackwardData(Times(sizes_.from_state, pass.batch),
                             is_lstm ? step.gates : step.state_gates, pass.tensors[kStateWeights],
                             before);
    if (!is_lstm) kernels.Add(memory.h_step, before, memory.carry, before);
  }
  if (sizes_.has_c0 && pass.input_gradients.back())
    kernels.Copy(memory.h_step, memory.carry, pass.input_gradients.back());
}

void CellLayer::StateWeightGradients(const Pass& pass, const Memory& memory) const {
  Kernels& kernels = *pass.kernels;
  const bool is_lstm = sizes_.kind == CellStep::kLstm;
  const int64_t width = sizes_.from_state.out_channels;
  if (is_lstm) {
    kernels.Copy(width, pass.tensor_sums[kInputBias], pass.tensor_sums[kStateBias]);
  } else {
    kernels.SumRows(sizes_.steps * memory.gates_step / width, width, memory.state_gates,
                    pass.tensor_sums[kStateBias]);
  }
  const int64_t steps = sizes_.has_h0 ? sizes_.steps : sizes_.steps - 1;
  if (steps == 0) {
    kernels.Fill(sizes_.from_state.weight_values(), 0, pass.tensor_sums[kStateWeights]);
    return;
  }
  const int64_t first = sizes_.reverse ? 0 : sizes_.steps - steps;
  kernels.ConvBackwardWeights(
      Times(sizes_.from_state, steps * pass.batch), memory.h_before + first * memory.h_step,
      (is_lstm ? memory.gates : memory.state_gates) + first * memory.gates_step,
      pass.tensor_sums[kStateWeights], {});
}

}  // namespace lockstep
