// The probe for each operation that cuDNN has.

#pragma once

#include "kernels/cuda/cudnn_conv.h"
#include "kernels/cuda/probe.h"

namespace lockstep::cuda {

// With fewer rows a BatchNorm's gradient is mostly cancellation, and no probe can judge it.
inline constexpr int64_t kFewestBatchNormRows = 16;

Probe ConvProbe(const ConvSpec& spec, ConvPass pass, bool allows_tf32);
Probe Bfloat16ConvProbe(const ConvSpec& spec, ConvPass pass);
Probe PoolProbe(const PoolSpec& spec);
Probe BatchNormProbe(const Normalization& sizes);
Probe RnnProbe(const SequenceSpec& spec, bool has_h0, bool has_c0, bool allows_tf32);

// One tiny probe of each kind, and of a dense layer, which the host can check in no time.
std::vector<Probe> TinyProbes(bool allows_tf32);

}  // namespace lockstep::cuda
