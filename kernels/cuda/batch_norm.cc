#include "kernels/cuda/cuda_kernels.h"

namespace lockstep::cuda {

const BatchNormDescriptors* CudaKernels::PlanFor(const Normalization& norm) {
  if (norm.channels > Context::kWorkspaceValues)
    errors_.Fail(Failure("a BatchNorm of ", norm.channels,
                         " channels is too large for the GPU's workspace"));
  if (!context_.Select()) return nullptr;
  const BatchNormDescriptors& descriptors =
      batch_norms_.try_emplace({norm.batch, norm.positions, norm.channels}, norm, errors_)
          .first->second;
  return errors_.ok() ? &descriptors : nullptr;
}

// The running statistics live on the servers, so cuDNN is given none to update.
void CudaKernels::BatchNorm(const Normalization& norm, bool training, DevicePtr y) {
  const BatchNormDescriptors* d = PlanFor(norm);
  if (d == nullptr) return;
  if (!training) {
    errors_.Check(cudnnBatchNormalizationForwardInference(
        context_.cudnn, CUDNN_BATCHNORM_SPATIAL, &kOne, &kZero, d->x.get(), norm.x.as(), d->x.get(),
        y.as(), d->channels.get(), norm.scale.as(), norm.shift.as(), norm.mean.as(),
        norm.variance.as(), norm.epsilon));
    return;
  }
  errors_.Check(cudnnBatchNormalizationForwardTraining(
      context_.cudnn, CUDNN_BATCHNORM_SPATIAL, &kOne, &kZero, d->x.get(), norm.x.as(), d->x.get(),
      y.as(), d->channels.get(), norm.scale.as(), norm.shift.as(), /*exponentialAverageFactor=*/0,
      nullptr, nullptr, norm.epsilon, norm.mean.as(), context_.workspace.as()));
  ConvertVariance(norm, /*to_variance=*/true, context_.workspace, norm.variance);
}

void CudaKernels::BatchNormBackward(const Normalization& norm,
                                    const NormalizationGradients& gradients) {
  const BatchNormDescriptors* d = PlanFor(norm);
  if (d == nullptr) return;
  ConvertVariance(norm, /*to_variance=*/false, norm.variance, context_.workspace);
  errors_.Check(cudnnBatchNormalizationBackward(
      context_.cudnn, CUDNN_BATCHNORM_SPATIAL, &kOne, &kZero, &kOne, &kZero, d->x.get(),
      norm.x.as(), d->x.get(), gradients.dy.as(), d->x.get(), gradients.dx.as(), d->channels.get(),
      norm.scale.as(), gradients.dscale.as(), gradients.dshift.as(), norm.epsilon, norm.mean.as(),
      context_.workspace.as()));
}

}  // namespace lockstep::cuda
