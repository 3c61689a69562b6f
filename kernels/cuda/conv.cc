#include <array>

#include "base/shape.h"
#include "kernels/cuda/algorithm.h"
#include "kernels/cuda/cuda_kernels.h"

namespace lockstep::cuda {
namespace {

// `ask` is one of cuDNN's heuristics. They time nothing, so the same GPU always gets the same
// answer.
template <typename Candidate, typename Ask, typename... Descriptors>
std::optional<decltype(Candidate::algo)> Choose(Context& context, size_t workspace_bytes, Ask ask,
                                                const Descriptors&... descriptors) {
  std::array<Candidate, 32> candidates{};
  int count = 0;
  if (!context.errors.Check(ask(context.cudnn, descriptors.get()...,
                                static_cast<int>(candidates.size()), &count, candidates.data())))
    return std::nullopt;
  const auto chosen = ChooseAlgorithm<Candidate>(std::span(candidates).first(count),
                                                 workspace_bytes, context.fast_math);
  if (!chosen)
    context.errors.Fail(
        Failure("cuDNN has no algorithm for a convolution of this size; try more --slices, or "
                "--fast_math"));
  return chosen;
}

int64_t GroupChannels(const ConvSpec& spec) { return spec.in_channels / spec.groups; }

}  // namespace

CudaKernels::ConvPlan* CudaKernels::PlanFor(const ConvSpec& spec) {
  const int64_t filter_values = RoundUp(spec.weight_values(), 256);
  if (filter_values > Context::kWorkspaceValues)
    errors_.Fail(
        Failure("a filter of ", filter_values, " values is too large for the GPU's workspace"));
  if (!context_.Select()) return nullptr;
  auto entry = convs_.find(BytesOf(spec));
  if (entry == convs_.end()) {
    entry = convs_
                .emplace(BytesOf(spec),
                         ConvPlan{{spec, context_.fast_math, errors_},
                                  context_.workspace,
                                  context_.workspace + filter_values,
                                  (Context::kWorkspaceValues - filter_values) * sizeof(float)})
                .first;
  }
  return errors_.ok() ? &entry->second : nullptr;
}

// cuBLAS is column-major, where the same memory holds the transposes: c' = b' * a'.
void CudaKernels::Multiply(bool transpose_a, bool transpose_b, int64_t m, int64_t n, int64_t k,
                           DevicePtr a, DevicePtr b, DevicePtr c) {
  if (!context_.Select()) return;
  errors_.Check(cublasSgemm_64(context_.cublas, transpose_b ? CUBLAS_OP_T : CUBLAS_OP_N,
                               transpose_a ? CUBLAS_OP_T : CUBLAS_OP_N, n, m, k, &kOne, b.as(),
                               transpose_b ? k : n, a.as(), transpose_a ? m : k, &kZero, c.as(),
                               n));
}

void CudaKernels::Conv(const ConvSpec& spec, DevicePtr x, DevicePtr weights, DevicePtr bias,
                       DevicePtr y) {
  if (spec.is_dense()) {
    Multiply(false, true, spec.batch, spec.out_channels, spec.in_channels, x, weights, y);
  } else if (ConvPlan* plan = PlanFor(spec)) {
    const ConvDescriptors& d = plan->descriptors;
    if (!plan->forward) {
      plan->forward = Choose<cudnnConvolutionFwdAlgoPerf_t>(context_, plan->workspace_bytes,
                                                            cudnnGetConvolutionForwardAlgorithm_v7,
                                                            d.x, d.filter, d.conv, d.y);
    }
    Transpose(spec.out_channels, GroupChannels(spec), Volume(spec.window.kernel), 1, weights,
              plan->filter);
    if (!errors_.ok()) return;
    errors_.Check(cudnnConvolutionForward(
        context_.cudnn, &kOne, d.x.get(), x.as(), d.filter.get(), plan->filter.as(), d.conv.get(),
        *plan->forward, plan->workspace.as(), plan->workspace_bytes, &kZero, d.y.get(), y.as()));
  }
  if (bias) AddToEachRow(spec.output_values() / spec.out_channels, spec.out_channels, bias, y);
}

void CudaKernels::ConvBackwardData(const ConvSpec& spec, DevicePtr dy, DevicePtr weights,
                                   DevicePtr dx) {
  if (spec.is_dense()) {
    Multiply(false, false, spec.batch, spec.in_channels, spec.out_channels, dy, weights, dx);
  } else if (ConvPlan* plan = PlanFor(spec)) {
    const ConvDescriptors& d = plan->descriptors;
    if (!plan->backward_data) {
      plan->backward_data = Choose<cudnnConvolutionBwdDataAlgoPerf_t>(
          context_, plan->workspace_bytes, cudnnGetConvolutionBackwardDataAlgorithm_v7, d.filter,
          d.y, d.conv, d.x);
    }
    Transpose(spec.out_channels, GroupChannels(spec), Volume(spec.window.kernel), 1, weights,
              plan->filter);
    if (!errors_.ok()) return;
    errors_.Check(cudnnConvolutionBackwardData(context_.cudnn, &kOne, d.filter.get(),
                                               plan->filter.as(), d.y.get(), dy.as(), d.conv.get(),
                                               *plan->backward_data, plan->workspace.as(),
                                               plan->workspace_bytes, &kZero, d.x.get(), dx.as()));
  }
}

void CudaKernels::ConvBackwardWeights(const ConvSpec& spec, DevicePtr x, DevicePtr dy,
                                      DevicePtr dweights, DevicePtr dbias) {
  if (dbias) SumRows(spec.output_values() / spec.out_channels, spec.out_channels, dy, dbias);
  if (spec.is_dense()) {
    Multiply(true, false, spec.out_channels, spec.in_channels, spec.batch, dy, x, dweights);
  } else if (ConvPlan* plan = PlanFor(spec)) {
    const ConvDescriptors& d = plan->descriptors;
    if (!plan->backward_weights) {
      plan->backward_weights = Choose<cudnnConvolutionBwdFilterAlgoPerf_t>(
          context_, plan->workspace_bytes, cudnnGetConvolutionBackwardFilterAlgorithm_v7, d.x, d.y,
          d.conv, d.filter);
    }
    if (!errors_.ok()) return;
    errors_.Check(cudnnConvolutionBackwardFilter(
        context_.cudnn, &kOne, d.x.get(), x.as(), d.y.get(), dy.as(), d.conv.get(),
        *plan->backward_weights, plan->workspace.as(), plan->workspace_bytes, &kZero,
        d.filter.get(), plan->filter.as()));
    Transpose(spec.out_channels, Volume(spec.window.kernel), GroupChannels(spec), 1, plan->filter,
              dweights);
  }
}

}  // namespace lockstep::cuda
