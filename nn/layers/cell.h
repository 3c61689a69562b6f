#pragma once

#include "nn/layer.h"

namespace lockstep {

// One recurrent cell run over a sequence in one direction, with backpropagation through time. An
// LSTM and a ConvLSTM differ only in their two products, which are dense or convolutions.
//
//   inputs:   x [steps, positions, channels]; then h0 and c0 [positions, hidden], where given
//   outputs:  every step's h; the last h; for an LSTM, the last c
//   tensors:  input weights, state weights, input bias, state bias
class CellLayer : public Layer {
 public:
  struct Sizes {
    CellStep::Kind kind = CellStep::kLstm;
    Activation activation = Activation::kTanh;
    int64_t steps = 1;
    bool reverse = false;
    bool has_h0 = false;
    bool has_c0 = false;
    ConvSpec from_input;  // Of one step of one sample.
    ConvSpec from_state;
  };

  explicit CellLayer(const Sizes& sizes) : sizes_(sizes) {}

  Traits traits() const override;
  void Forward(const Pass& pass) const override;
  void Backward(const Pass& pass) const override;

 private:
  struct Memory;

  // The nth step that the cell takes.
  CellStep Step(const Pass& pass, const Memory& memory, int64_t n) const;
  int64_t TimeOf(int64_t n) const { return sizes_.reverse ? sizes_.steps - 1 - n : n; }
  void BackwardThroughTime(const Pass& pass, const Memory& memory) const;
  void StateWeightGradients(const Pass& pass, const Memory& memory) const;

  const Sizes sizes_;
};

}  // namespace lockstep
