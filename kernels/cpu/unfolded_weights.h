// The gradient of a convolution's weights as one product of matrices: the output's gradient times
// the input's windows, each written out as a row.

#pragma once

#include "kernels/cpu/onednn.h"

namespace lockstep {

// Whether it can do this convolution, and is known to be quicker than oneDNN's own on it.
bool SuitsUnfolding(const ConvSpec& spec);

void UnfoldedBackwardWeights(const ConvSpec& spec, DevicePtr x, DevicePtr dy, DevicePtr dweights,
                             OneDnn& onednn, Scratch& scratch);

}  // namespace lockstep
