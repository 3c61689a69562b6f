#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <variant>

#include "kernels/cuda/cell.h"
#include "kernels/cuda/digest.h"
#include "kernels/cuda/movement.h"
#include "kernels/cuda/normalization.h"
#include "kernels/cuda/score.h"
#include "kernels/cuda/window.h"

namespace lockstep::cuda {

using OwnKernel =
    std::variant<ActivateKernel, AddKernel, BatchNormBackwardKernel, BatchNormKernel,
                 ByLengthKernel, CellKernel, ClassScoreKernel, ColumnSumKernel<BatchNormTerm>,
                 ColumnSumKernel<LayerNormRows>, ColumnSumKernel<ScoreTerm>,
                 ColumnSumKernel<StoredTerm>, CopyKernel, CopyPartsKernel, CopyRowsKernel,
                 DigestKernel, FillKernel, FoldKernel, GatherKernel, InverseDeviationKernel,
                 LastStepKernel, LayerNormKernel, MultiplyKernel, NoiseKernel, NormalizeBytesKernel,
                 PoolBackwardKernel, PoolKernel, RoundKernel, ScaleKernel, ScatterKernel,
                 SeedKernel, SoftmaxKernel, StatisticsKernel, StretchBackwardKernel, StretchKernel,
                 SwapTimeKernel, TransposeKernel, UnfoldKernel>;

// Queues `count` items of a kernel. launch.cu, the only file that nvcc compiles, defines it.
cudaError_t LaunchOn(cudaStream_t stream, int64_t count, const OwnKernel& kernel);

}  // namespace lockstep::cuda
