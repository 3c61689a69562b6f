// Convolutions with 3 x 3 or 5 x 5 taps in a plane, and any number in depth, by Winograd's method.
//
// A tile of 6 x 6 inputs and the taps are taken to 36 points, where a product of matrices sums over
// the channels. That gives 4 x 4 outputs, or 2 x 2, with a quarter or a third of the products.
//
// A tile's results share its rounding errors, so a huge value or a NaN spoils results whose windows
// do not even hold it. Both passes look for those, and the caller must compute them another way.

#pragma once

#include <vector>

#include "kernels/cpu/correlation.h"
#include "kernels/cpu/held_weights.h"
#include "kernels/cpu/output_marks.h"
#include "kernels/cpu/scratch.h"

namespace lockstep {

// Whether it can do this convolution, and should be quicker than a direct one.
bool SuitsWinograd(const ConvSpec& spec);

// `bias` may be null.
[[nodiscard]] OutputMarks WinogradConv(const Correlation& conv, const float* x,
                                       const float* weights, const float* bias, float* y,
                                       Scratch& scratch, HeldWeights& held);
// Returns the input channels whose weights have spoiled gradients.
[[nodiscard]] std::vector<int64_t> WinogradBackwardWeights(const ConvSpec& spec, const float* x,
                                                           const float* dy, float* dweights,
                                                           Scratch& scratch);

}  // namespace lockstep
