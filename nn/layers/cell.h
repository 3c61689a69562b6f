#pragma once

#include "nn/layer.h"

namespace lockstep {

// One recurrent cell run over a sequence in one direction; see SequenceSpec.
//
//   inputs:   x; then h0, c0 and the lengths, where given
//   outputs:  every step's h; the last h; for an LSTM, the last c
//   tensors:  input weights, state weights, input bias, state bias
class CellLayer : public Layer {
 public:
  CellLayer(const SequenceSpec& one_sample, bool has_h0, bool has_c0)
      : spec_(one_sample), has_h0_(has_h0), has_c0_(has_c0) {}

  Traits traits() const override;
  void Forward(const Pass& pass) const override;
  void Backward(const Pass& pass) const override;

 private:
  using Pointers = std::vector<DevicePtr>;

  int LengthsInput() const { return 1 + (has_h0_ ? 1 : 0) + (has_c0_ ? 1 : 0); }
  SequenceSpec SpecFor(int64_t batch) const;
  SequenceArrays Arrays(const Pointers& inputs, const Pointers& outputs, const Pointers& tensors,
                        DevicePtr state) const;

  const SequenceSpec spec_;
  const bool has_h0_;
  const bool has_c0_;
};

}  // namespace lockstep
