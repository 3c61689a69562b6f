#include "kernels/cuda/cuda_kernels.h"

#include <algorithm>
#include <bit>

#include "base/bytes.h"
#include "kernels/cuda/cudnn_batch_norm.h"
#include "kernels/cuda/cudnn_pool.h"
#include "kernels/cuda/cudnn_rnn.h"
#include "kernels/cuda/descriptors.h"
#include "kernels/cuda/probes.h"

namespace lockstep::cuda {

Kernels& CudaKernels::Remembered(std::string key, absl::FunctionRef<Choice()> choose) {
  if (!context_.options.uses_cudnn) return own_;
  const auto [entry, is_new] = choices_.try_emplace(std::move(key));
  if (is_new) entry->second = choose();
  return entry->second ? *entry->second : own_;
}

// A step of a ConvLSTM whose sizes are all odd starts anywhere. That depends on the shape alone.
Kernels& CudaKernels::For(const ConvSpec& spec, ConvPass pass,
                          std::initializer_list<DevicePtr> arrays) {
  const auto is_aligned = [](DevicePtr array) {
    return reinterpret_cast<uintptr_t>(array.address()) % 16 == 0;
  };
  const bool is_bfloat16 = arrays.begin()->is_bfloat16();
  if ((spec.is_dense() && !is_bfloat16) || !std::ranges::all_of(arrays, is_aligned)) return own_;
  return Remembered(absl::StrCat("conv ", pass, is_bfloat16, BytesOf(spec)), [&] {
    const Probe probe =
        is_bfloat16 ? Bfloat16ConvProbe(spec, pass) : ConvProbe(spec, pass, context_.allows_tf32());
    return probe.Choose(own_, ConvWays(own_, spec, pass, is_bfloat16));
  });
}

Kernels& CudaKernels::For(const PoolSpec& spec) {
  return Remembered(absl::StrCat("pool ", BytesOf(spec)),
                    [&] { return PoolProbe(spec).Choose(own_, PoolWays(own_, spec)); });
}

Kernels& CudaKernels::For(const Normalization& norm) {
  if (norm.rows() < kFewestBatchNormRows || norm.addend || norm.rectifies || norm.x.is_bfloat16())
    return own_;
  const std::array<int64_t, 4> sizes = {norm.batch, norm.positions, norm.channels,
                                        std::bit_cast<int32_t>(norm.epsilon)};
  return Remembered(absl::StrCat("norm ", BytesOf(sizes)),
                    [&] { return BatchNormProbe(norm).Choose(own_, BatchNormWays(own_, norm)); });
}

Kernels& CudaKernels::For(const SequenceSpec& spec, const SequenceArrays& arrays) {
  const bool has_h0 = static_cast<bool>(arrays.h0);
  const bool has_c0 = static_cast<bool>(arrays.c0);
  const std::array<int64_t, 8> sizes = {spec.kind,
                                        spec.batch,
                                        spec.steps,
                                        spec.reverse,
                                        spec.from_input.in_channels,
                                        spec.from_state.in_channels,
                                        has_h0,
                                        has_c0};
  return Remembered(absl::StrCat("rnn ", BytesOf(sizes)), [&] {
    return RnnProbe(spec, has_h0, has_c0, context_.allows_tf32()).Choose(own_, RnnWays(own_, spec));
  });
}

void CudaKernels::Conv(const ConvSpec& spec, DevicePtr x, DevicePtr weights, DevicePtr bias,
                       DevicePtr y) {
  For(spec, ConvPass::kForward, {x, weights, y}).Conv(spec, x, weights, bias, y);
}

void CudaKernels::ConvBackwardData(const ConvSpec& spec, DevicePtr dy, DevicePtr weights,
                                   DevicePtr dx) {
  For(spec, ConvPass::kBackwardData, {dy, weights, dx}).ConvBackwardData(spec, dy, weights, dx);
}

void CudaKernels::ConvBackwardWeights(const ConvSpec& spec, DevicePtr x, DevicePtr dy,
                                      DevicePtr dweights, DevicePtr dbias) {
  For(spec, ConvPass::kBackwardWeights, {x, dy, dweights})
      .ConvBackwardWeights(spec, x, dy, dweights, dbias);
}

void CudaKernels::Pool(const PoolSpec& spec, const PoolArrays& arrays) {
  (arrays.x.is_bfloat16() ? own_ : For(spec)).Pool(spec, arrays);
}

void CudaKernels::PoolBackward(const PoolSpec& spec, const PoolArrays& forward, DevicePtr dy,
                               DevicePtr dx) {
  (dy.is_bfloat16() ? own_ : For(spec)).PoolBackward(spec, forward, dy, dx);
}

// Inference is one pass over the values, where cuDNN has nothing to add.
void CudaKernels::BatchNorm(const Normalization& norm, bool training, DevicePtr y) {
  (training ? For(norm) : own_).BatchNorm(norm, training, y);
}

void CudaKernels::BatchNormBackward(const Normalization& norm,
                                    const NormalizationGradients& gradients) {
  For(norm).BatchNormBackward(norm, gradients);
}

// A ConvLSTM goes step by step on this class, so that its convolutions reach cuDNN. So does any
// cell with lengths.
void CudaKernels::Sequence(const SequenceSpec& spec, const SequenceArrays& arrays) {
  RnnDescriptors::Supports(spec) ? For(spec, arrays).Sequence(spec, arrays)
                                 : OwnKernels::Sequence(spec, arrays);
}

void CudaKernels::SequenceBackward(const SequenceSpec& spec, const SequenceArrays& arrays,
                                   const SequenceArrays& gradients) {
  RnnDescriptors::Supports(spec) ? For(spec, arrays).SequenceBackward(spec, arrays, gradients)
                                 : OwnKernels::SequenceBackward(spec, arrays, gradients);
}

}  // namespace lockstep::cuda
