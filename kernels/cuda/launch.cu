#include "kernels/cuda/cell.h"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/movement.h"
#include "kernels/cuda/normalization.h"
#include "kernels/cuda/score.h"

namespace lockstep::cuda {

template <typename Kernel>
__global__ void RunGrid(const Kernel kernel, int64_t count) {
  RunThread(kernel, count, gridDim.x, blockIdx.x, threadIdx.x);
}

template <typename Kernel>
cudaError_t LaunchOn(cudaStream_t stream, int64_t count, const Kernel& kernel) {
  RunGrid<<<BlocksFor(count), kBlockThreads, 0, stream>>>(kernel, count);
  return cudaGetLastError();
}

template cudaError_t LaunchOn(cudaStream_t, int64_t, const ActivateKernel&);
template cudaError_t LaunchOn(cudaStream_t, int64_t, const AddKernel&);
template cudaError_t LaunchOn(cudaStream_t, int64_t, const CellKernel&);
template cudaError_t LaunchOn(cudaStream_t, int64_t, const ColumnSumKernel<LayerNormRows>&);
template cudaError_t LaunchOn(cudaStream_t, int64_t, const ColumnSumKernel<ScoreTerm>&);
template cudaError_t LaunchOn(cudaStream_t, int64_t, const ColumnSumKernel<StoredTerm>&);
template cudaError_t LaunchOn(cudaStream_t, int64_t, const CopyRowsKernel&);
template cudaError_t LaunchOn(cudaStream_t, int64_t, const FillKernel&);
template cudaError_t LaunchOn(cudaStream_t, int64_t, const GatherKernel&);
template cudaError_t LaunchOn(cudaStream_t, int64_t, const InverseDeviationKernel&);
template cudaError_t LaunchOn(cudaStream_t, int64_t, const LayerNormKernel&);
template cudaError_t LaunchOn(cudaStream_t, int64_t, const NoiseKernel&);
template cudaError_t LaunchOn(cudaStream_t, int64_t, const NormalizeBytesKernel&);
template cudaError_t LaunchOn(cudaStream_t, int64_t, const ScaleKernel&);
template cudaError_t LaunchOn(cudaStream_t, int64_t, const ScatterKernel&);
template cudaError_t LaunchOn(cudaStream_t, int64_t, const TransposeKernel&);

}  // namespace lockstep::cuda
