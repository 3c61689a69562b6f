// The fused gates of a recurrent step; see CellStep. An item is one hidden value of one row.

#pragma once

#include "kernels/cuda/activation.h"

namespace lockstep::cuda {

// Forward if `dh` is null.
struct CellKernel {
  LOCKSTEP_HOST_DEVICE void operator()(int64_t i) const {
    const int64_t first = i / hidden * (is_lstm ? 4 : 3) * hidden + i % hidden;
    if (dh == nullptr) {
      is_lstm ? LstmForward(i, first) : GruForward(i, first);
    } else {
      is_lstm ? LstmBackward(i, gates + first) : GruBackward(i, gates + first, state_gates + first);
    }
  }

  LOCKSTEP_HOST_DEVICE float FromState(int64_t first, int gate) const {
    return state_bias[gate * hidden + first % hidden] +
           (h_before == nullptr ? 0 : state_gates[first + gate * hidden]);
  }

  LOCKSTEP_HOST_DEVICE float Open(int64_t first, int gate,
                                  Activation kind = Activation::kSigmoid) const {
    float& value = gates[first + gate * hidden];
    return value = Activated(kind, value + FromState(first, gate));
  }

  LOCKSTEP_HOST_DEVICE void LstmForward(int64_t i, int64_t first) const {
    c[i] = Open(first, 1) * (c_before == nullptr ? 0 : c_before[i]) +
           Open(first, 0) * Open(first, 2, activation);
    h[i] = Open(first, 3) * Activated(activation, c[i]);
  }

  LOCKSTEP_HOST_DEVICE void GruForward(int64_t i, int64_t first) const {
    const int64_t last = first + 2 * hidden;
    const float from_state = FromState(first, 2);
    const float n = Activated(activation, gates[last] + Open(first, 0) * from_state);
    state_gates[last] = from_state;
    gates[last] = n;
    h[i] = n + Open(first, 1) * ((h_before == nullptr ? 0 : h_before[i]) - n);
  }

  LOCKSTEP_HOST_DEVICE void LstmBackward(int64_t i, float* own) const {
    const float in = own[0];
    const float forget = own[hidden];
    const float candidate = own[2 * hidden];
    const float out = own[3 * hidden];
    const float squashed = Activated(activation, c[i]);
    const float dc = carry[i] + Through(activation, squashed, dh[i] * out);
    own[0] = Through(Activation::kSigmoid, in, dc * candidate);
    own[hidden] = Through(Activation::kSigmoid, forget, c_before == nullptr ? 0 : dc * c_before[i]);
    own[2 * hidden] = Through(activation, candidate, dc * in);
    own[3 * hidden] = Through(Activation::kSigmoid, out, dh[i] * squashed);
    carry[i] = dc * forget;
  }

  LOCKSTEP_HOST_DEVICE void GruBackward(int64_t i, float* own, float* of_state) const {
    const float reset = own[0];
    const float update = own[hidden];
    const float n = own[2 * hidden];
    const float dn = Through(activation, n, dh[i] * (1 - update));
    own[0] = of_state[0] = Through(Activation::kSigmoid, reset, dn * of_state[2 * hidden]);
    own[hidden] = of_state[hidden] = Through(Activation::kSigmoid, update,
                                             dh[i] * ((h_before == nullptr ? 0 : h_before[i]) - n));
    own[2 * hidden] = dn;
    of_state[2 * hidden] = dn * reset;
    carry[i] = dh[i] * update;
  }

  bool is_lstm;
  Activation activation;
  int64_t hidden;
  float* gates;
  float* state_gates;
  const float* state_bias;
  const float* h_before;
  const float* c_before;
  float* h;
  float* c;
  const float* dh;
  float* carry;
};

}  // namespace lockstep::cuda
