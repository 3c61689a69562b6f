// A recurrent cell over a sequence, step by step on the other kernels.

#include <utility>

#include "base/shape.h"
#include "kernels/kernels.h"

namespace lockstep {
namespace {

ConvSpec Times(ConvSpec spec, int64_t count) {
  spec.batch *= count;
  return spec;
}

// The state's arrays have time first, so that a step's rows lie together, and the products with the
// input, and all weight gradients, are each one call over the whole sequence.
class Stepwise {
 public:
  Stepwise(const SequenceSpec& spec, const SequenceArrays& arrays)
      : spec_(spec),
        arrays_(arrays),
        is_lstm_(spec.kind == CellStep::kLstm),
        from_input_(Times(spec.from_input, spec.steps * spec.batch)),
        from_state_(Times(spec.from_state, spec.batch)),
        h_step_(from_state_.input_values()),
        gates_step_(from_state_.output_values()) {
    int64_t end = 0;
    const auto take = [&](int64_t count) {
      state_values_ += count;
      return arrays.state + std::exchange(end, end + RoundUp(count, kArrayAlignValues));
    };
    x_ = take(from_input_.input_values());
    gates_ = take(spec.steps * gates_step_);
    state_gates_ = take((is_lstm_ ? 1 : spec.steps) * gates_step_);
    // There is a place for h0 beside the first step's h, so that all h_before lie together too.
    h_ = take((spec.steps + 1) * h_step_) + (spec.reverse ? 0 : h_step_);
    h_before_ = h_ + (spec.reverse ? h_step_ : -h_step_);
    c_ = take(is_lstm_ ? spec.steps * h_step_ : 0);
    dy_ = take(spec.steps * h_step_);
    dh_ = take(h_step_);
    carry_ = take(h_step_);
    held_dh_ = take(spec.is_ragged ? h_step_ : 0);
    held_carry_ = take(spec.is_ragged ? h_step_ : 0);
  }

  int64_t state_values() const { return state_values_; }

  void Forward(Kernels& kernels) const {
    kernels.Transpose(1, spec_.batch, spec_.steps, spec_.from_input.input_values(), arrays_.x, x_);
    kernels.Conv(from_input_, x_, arrays_.input_weights, arrays_.input_bias, gates_);
    if (arrays_.h0) kernels.Copy(h_step_, arrays_.h0, Step(0).h_before);
    for (int64_t n = 0; n < spec_.steps; ++n) {
      const CellStep step = Step(n);
      // The product with a state of zeros is skipped.
      if (step.h_before)
        kernels.Conv(from_state_, step.h_before, arrays_.state_weights, {}, step.state_gates);
      kernels.Cell(step);
      if (spec_.is_ragged) kernels.ByLength(RaggedAt(n), step.h, step.h_before, step.h);
      if (spec_.is_ragged && is_lstm_) kernels.ByLength(RaggedAt(n), step.c, step.c_before, step.c);
    }
    kernels.Transpose(1, spec_.steps, spec_.batch, spec_.from_state.input_values(), h_, arrays_.y);
    const CellStep last = Step(spec_.steps - 1);
    kernels.Copy(h_step_, last.h, arrays_.last_h);
    if (is_lstm_) kernels.Copy(h_step_, last.c, arrays_.last_c);
  }

  void Backward(Kernels& kernels, const SequenceArrays& gradients) const {
    BackwardThroughTime(kernels, gradients);
    kernels.ConvBackwardWeights(from_input_, x_, gates_, gradients.input_weights,
                                gradients.input_bias);
    StateWeightGradients(kernels, gradients);
    if (!gradients.x) return;
    kernels.ConvBackwardData(from_input_, gates_, arrays_.input_weights, x_);
    kernels.Transpose(1, spec_.steps, spec_.batch, spec_.from_input.input_values(), x_,
                      gradients.x);
  }

 private:
  int64_t TimeOf(int64_t n) const { return spec_.reverse ? spec_.steps - 1 - n : n; }

  Ragged RaggedAt(int64_t n) const {
    return {spec_.batch, 1, spec_.from_state.input_values(), TimeOf(n), arrays_.lengths};
  }

  // Moves the gradient of the samples that lack the nth step to `held`, to bypass it.
  void SetAside(Kernels& kernels, int64_t n, DevicePtr gradient, DevicePtr held) const {
    kernels.ByLength(RaggedAt(n), {}, gradient, held);
    kernels.ByLength(RaggedAt(n), gradient, {}, gradient);
  }

  // The nth step that the cell takes.
  CellStep Step(int64_t n) const {
    const int64_t t = TimeOf(n);
    return {.kind = spec_.kind,
            .activation = spec_.activation,
            .rows = h_step_ / spec_.from_state.in_channels,
            .hidden = spec_.from_state.in_channels,
            .gates = gates_ + t * gates_step_,
            .state_gates = state_gates_ + (is_lstm_ ? 0 : t * gates_step_),
            .state_bias = arrays_.state_bias,
            .h_before = n > 0 || arrays_.h0 ? h_before_ + t * h_step_ : DevicePtr(),
            .c_before = n > 0 && is_lstm_ ? c_ + TimeOf(n - 1) * h_step_ : arrays_.c0,
            .h = h_ + t * h_step_,
            .c = is_lstm_ ? c_ + t * h_step_ : DevicePtr()};
  }

  // Leaves the gradients of the two products in place of the gates.
  void BackwardThroughTime(Kernels& kernels, const SequenceArrays& gradients) const {
    const auto copy_or_zero = [&](DevicePtr from, DevicePtr to) {
      from ? kernels.Copy(h_step_, from, to) : kernels.Fill(h_step_, 0, to);
    };
    if (gradients.y)
      kernels.Transpose(1, spec_.batch, spec_.steps, spec_.from_state.input_values(), gradients.y,
                        dy_);
    copy_or_zero(gradients.last_h, dh_);
    if (is_lstm_) copy_or_zero(gradients.last_c, carry_);
    for (int64_t n = spec_.steps - 1; n >= 0; --n) {
      const CellStep step = Step(n);
      if (gradients.y) kernels.Add(h_step_, dh_, dy_ + TimeOf(n) * h_step_, dh_);
      if (spec_.is_ragged) SetAside(kernels, n, dh_, held_dh_);
      if (spec_.is_ragged && is_lstm_) SetAside(kernels, n, carry_, held_carry_);
      kernels.CellBackward(step, dh_, carry_);
      if (spec_.is_ragged && is_lstm_) kernels.Add(h_step_, carry_, held_carry_, carry_);
      const DevicePtr before = n > 0 ? dh_ : gradients.h0;
      if (!before) break;
      kernels.ConvBackwardData(from_state_, is_lstm_ ? step.gates : step.state_gates,
                               arrays_.state_weights, before);
      if (!is_lstm_) kernels.Add(h_step_, before, carry_, before);
      if (spec_.is_ragged) kernels.Add(h_step_, before, held_dh_, before);
    }
    if (gradients.c0) kernels.Copy(h_step_, carry_, gradients.c0);
  }

  void StateWeightGradients(Kernels& kernels, const SequenceArrays& gradients) const {
    const int64_t width = from_state_.out_channels;
    if (is_lstm_) {
      kernels.Copy(width, gradients.input_bias, gradients.state_bias);
    } else {
      kernels.SumRows(spec_.steps * gates_step_ / width, width, state_gates_, gradients.state_bias);
    }
    const int64_t steps = arrays_.h0 ? spec_.steps : spec_.steps - 1;
    if (steps == 0) {
      kernels.Fill(from_state_.weight_values(), 0, gradients.state_weights);
      return;
    }
    const int64_t first = spec_.reverse ? 0 : spec_.steps - steps;
    kernels.ConvBackwardWeights(Times(from_state_, steps), h_before_ + first * h_step_,
                                (is_lstm_ ? gates_ : state_gates_) + first * gates_step_,
                                gradients.state_weights, {});
  }

  const SequenceSpec& spec_;
  const SequenceArrays arrays_;
  const bool is_lstm_;
  const ConvSpec from_input_;  // Of all steps.
  const ConvSpec from_state_;  // Of one.
  const int64_t h_step_;
  const int64_t gates_step_;
  int64_t state_values_ = 0;  // Without the gaps between the arrays.
  DevicePtr x_, gates_, state_gates_, h_, h_before_, c_, dy_, dh_, carry_, held_dh_, held_carry_;
};

}  // namespace

int64_t StepwiseStateValues(const SequenceSpec& spec) { return Stepwise(spec, {}).state_values(); }

void Kernels::Sequence(const SequenceSpec& spec, const SequenceArrays& arrays) {
  Stepwise(spec, arrays).Forward(*this);
}

void Kernels::SequenceBackward(const SequenceSpec& spec, const SequenceArrays& arrays,
                               const SequenceArrays& gradients) {
  Stepwise(spec, arrays).Backward(*this, gradients);
}

}  // namespace lockstep
