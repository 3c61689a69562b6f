// Kernels on Highway, for work that oneDNN lacks or that is too small for its overhead.

#pragma once

#include <vector>

#include "base/shape.h"
#include "kernels/specs.h"

namespace lockstep {

// Each does what the Kernels method of the same name does.
void VectorAdd(int64_t count, DevicePtr a, DevicePtr b, DevicePtr sum);
void VectorRound(int64_t count, DevicePtr from, DevicePtr to);
void VectorSumRows(int64_t rows, int64_t width, DevicePtr from, float* sums);
// These two share their work among the threads themselves.
void VectorBatchNorm(const Normalization& norm, bool training, DevicePtr y);
void VectorBatchNormBackward(const Normalization& norm, const NormalizationGradients& gradients);

// Both passes of a ReLU: 0 where `gates` is not positive, and else `from`.
void VectorGate(int64_t count, DevicePtr gates, DevicePtr from, DevicePtr to);
// oneDNN's maxima and exponentials turn a NaN into a number, so it must not be given one.
bool VectorHasNan(int64_t count, const float* values);
// For each column, whether over an eighth of its values are below 2^-13 of its largest. Zeros do
// not count, and nor do those near the largest, since fill values may be most of a column.
std::vector<bool> VectorFindOutliers(int64_t rows, int64_t width, const float* values);

// Some of the output's rows, counted through all samples and depths. A choice is the maximum's
// place in its sample.
void VectorMaxPool(const PoolSpec& spec, const PoolArrays& arrays, Range rows);

// Some rows of Kernels::Cell if `dh` is null, and else of Kernels::CellBackward.
void VectorCell(const CellStep& step, Range rows, const float* dh, float* carry);

}  // namespace lockstep
