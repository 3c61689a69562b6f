// Shares the Highway kernels' work among the compute threads.

#include <omp.h>

#include "kernels/cpu/cpu_kernels.h"
#include "kernels/cpu/vector_kernels.h"

namespace lockstep {
namespace {

// Calls `work` on parts of `count` independent items. Small work stays on this thread.
void InParts(int64_t count, int64_t values_each, absl::FunctionRef<void(Range)> work) {
  constexpr int64_t kFewestSharedValues = 1 << 16;
  if (count * values_each < kFewestSharedValues || omp_get_max_threads() == 1) {
    work({0, count});
    return;
  }
#pragma omp parallel
  work(EvenPart(count, omp_get_num_threads(), omp_get_thread_num()));
}

}  // namespace

void CpuKernels::Add(int64_t count, DevicePtr a, DevicePtr b, DevicePtr sum) {
  InParts(count, 1, [&](Range part) {
    VectorAdd(part.size(), a.as() + part.begin, b.as() + part.begin, sum.as() + part.begin);
  });
}

void CpuKernels::SumRows(int64_t rows, int64_t width, DevicePtr from, DevicePtr sums) {
  VectorSumRows(rows, width, from.as(), sums.as());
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
