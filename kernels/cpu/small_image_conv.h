// Convolutions of small images, one position at a time and with samples as the rows of a product.
// So the rows never run short at an edge, and taps that meet the padding are left out.

#pragma once

#include "kernels/cpu/correlation.h"
#include "kernels/cpu/held_weights.h"
#include "kernels/cpu/scratch.h"

namespace lockstep {

// Whether it can do this convolution, and is known to be quicker than oneDNN on it.
bool SuitsSmallImageConv(const ConvSpec& spec);
// `bias` may be null.
void SmallImageConv(const Correlation& conv, const float* x, const float* weights,
                    const float* bias, float* y, Scratch& scratch, HeldWeights& held);

}  // namespace lockstep
