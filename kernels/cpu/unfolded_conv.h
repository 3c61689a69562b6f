// Convolutions as products of matrices, with each window of the input written out as a row.

#pragma once

#include <span>

#include "kernels/cpu/correlation.h"
#include "kernels/cpu/onednn.h"
#include "kernels/cpu/output_marks.h"

namespace lockstep {

// Whether it is known to give this convolution's gradient of weights quicker than oneDNN's own.
bool SuitsUnfolding(const ConvSpec& spec);

void UnfoldedBackwardWeights(const ConvSpec& spec, DevicePtr x, DevicePtr dy, DevicePtr dweights,
                             OneDnn& onednn, Scratch& scratch);

// Writes only the gradients that belong to these input channels.
void UnfoldedBackwardWeightsOf(std::span<const int64_t> channels, const ConvSpec& spec, DevicePtr x,
                               DevicePtr dy, DevicePtr dweights, OneDnn& onednn, Scratch& scratch);

// Writes the marked outputs, and perhaps other channels at their positions. `bias` may be null.
void UnfoldedConvAt(const OutputMarks& marks, const Correlation& conv, const float* x,
                    const float* weights, const float* bias, float* y);

}  // namespace lockstep
