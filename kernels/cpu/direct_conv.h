// Convolutions in a plane as products on a padded copy of each sample, for the shapes on which
// oneDNN is slow.

#pragma once

#include "kernels/cpu/correlation.h"
#include "kernels/cpu/held_weights.h"
#include "kernels/cpu/scratch.h"

namespace lockstep {

// It takes convolutions with few channels on either side.
bool SuitsDirectConv(const ConvSpec& spec);
// `bias` may be null.
void DirectConv(const Correlation& conv, const float* x, const float* weights, const float* bias,
                float* y, Scratch& scratch, HeldWeights& held);

}  // namespace lockstep
