#include "kernels/cuda/cuda_kernels.h"

namespace lockstep::cuda {

const PoolDescriptors* CudaKernels::PlanFor(const PoolSpec& spec) {
  if (!context_.Select()) return nullptr;
  const PoolDescriptors& descriptors =
      pools_.try_emplace(std::string(BytesOf(spec)), spec, errors_).first->second;
  return errors_.ok() ? &descriptors : nullptr;
}

void CudaKernels::Pool(const PoolSpec& spec, const PoolArrays& arrays) {
  const PoolDescriptors* d = PlanFor(spec);
  if (d == nullptr) return;
  errors_.Check(cudnnPoolingForward(context_.cudnn, d->pool.get(), &kOne, d->x.get(), arrays.x.as(),
                                    &kZero, d->y.get(), arrays.y.as()));
}

void CudaKernels::PoolBackward(const PoolSpec& spec, const PoolArrays& forward, DevicePtr dy,
                               DevicePtr dx) {
  const PoolDescriptors* d = PlanFor(spec);
  if (d == nullptr) return;
  errors_.Check(cudnnPoolingBackward(context_.cudnn, d->pool.get(), &kOne, d->y.get(),
                                     forward.y.as(), d->y.get(), dy.as(), d->x.get(),
                                     forward.x.as(), &kZero, d->x.get(), dx.as()));
}

}  // namespace lockstep::cuda
