// Shares the Highway kernels' work among the compute threads.

#include "kernels/cpu/cpu_kernels.h"
#include "kernels/cpu/parts.h"
#include "kernels/cpu/vector_kernels.h"

namespace lockstep {

void CpuKernels::Add(int64_t count, DevicePtr a, DevicePtr b, DevicePtr sum) {
  InParts(count, 1, [&](Range part) {
    VectorAdd(part.size(), a + part.begin, b + part.begin, sum + part.begin);
  });
}

void CpuKernels::Round(int64_t count, DevicePtr from, DevicePtr to) {
  InParts(count, 1,
          [&](Range part) { VectorRound(part.size(), from + part.begin, to + part.begin); });
}

void CpuKernels::SumRows(int64_t rows, int64_t width, DevicePtr from, DevicePtr sums) {
  VectorSumRows(rows, width, from, sums.as());
}

void CpuKernels::BatchNorm(const Normalization& norm, bool training, DevicePtr y) {
  VectorBatchNorm(norm, training, y);
}

void CpuKernels::BatchNormBackward(const Normalization& norm,
                                   const NormalizationGradients& gradients) {
  VectorBatchNormBackward(norm, gradients);
}

void CpuKernels::Cell(const CellStep& step) {
  InParts(step.rows, step.num_gates() * step.hidden,
          [&](Range rows) { VectorCell(step, rows, nullptr, nullptr); });
}

void CpuKernels::CellBackward(const CellStep& step, DevicePtr dh, DevicePtr carry) {
  InParts(step.rows, step.num_gates() * step.hidden,
          [&](Range rows) { VectorCell(step, rows, dh.as(), carry.as()); });
}

}  // namespace lockstep
