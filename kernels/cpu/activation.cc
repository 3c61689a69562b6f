#include "kernels/cpu/cpu_kernels.h"
#include "kernels/cpu/parts.h"
#include "kernels/cpu/vector_kernels.h"

namespace lockstep {
namespace {

struct Function {
  dnnl::algorithm algorithm;
  float alpha = 0;
  float beta = 0;
};

Function FunctionOf(Activation kind) {
  using enum dnnl::algorithm;
  // In the order of Activation.
  constexpr auto kFunctions = std::to_array<Function>({{eltwise_relu_use_dst_for_bwd},
                                                       {eltwise_tanh_use_dst_for_bwd},
                                                       {eltwise_logistic_use_dst_for_bwd},
                                                       {eltwise_gelu_erf},
                                                       {eltwise_swish, 1},
                                                       {eltwise_clip_v2, 0, 6},
                                                       {eltwise_hardswish, 1.0F / 6, 0.5F},
                                                       {eltwise_hardsigmoid, 1.0F / 6, 0.5F}});
  return kFunctions[static_cast<size_t>(kind)];
}

dnnl::eltwise_forward::primitive_desc Forward(const OneDnn& onednn, Activation kind,
                                              int64_t count) {
  const auto [algorithm, alpha, beta] = FunctionOf(kind);
  return {onednn.engine(),
          dnnl::prop_kind::forward_training,
          algorithm,
          RowMajor({count}),
          RowMajor({count}),
          alpha,
          beta,
          OneDnn::Attributes()};
}

void Gate(int64_t count, DevicePtr gates, DevicePtr from, DevicePtr to) {
  InParts(count, 1, [&](Range part) {
    VectorGate(part.size(), gates + part.begin, from + part.begin, to + part.begin);
  });
}

}  // namespace

void CpuKernels::Activate(Activation kind, int64_t count, DevicePtr x, DevicePtr y) {
  if (kind == Activation::kRelu) {
    Gate(count, x, x, y);
    return;
  }
  if (VectorHasNan(count, x.as())) {
    ReferenceKernels::Activate(kind, count, x, y);
    return;
  }
  onednn_.Run(KeyOf("activate", kind, count),
              [&]() -> OneDnn::Recipe { return {Forward(onednn_, kind, count)}; },
              {{DNNL_ARG_SRC, x}, {DNNL_ARG_DST, y}});
}

void CpuKernels::ActivateBackward(Activation kind, int64_t count, DevicePtr y, DevicePtr dy,
                                  DevicePtr dx) {
  if (kind == Activation::kRelu) {
    Gate(count, y, dy, dx);
    return;
  }
  const auto make = [&]() -> OneDnn::Recipe {
    const auto forward = Forward(onednn_, kind, count);
    const dnnl::memory::desc all = RowMajor({count});
    return {dnnl::eltwise_backward::primitive_desc(
        onednn_.engine(), forward.get_algorithm(), all, all, all, forward.get_alpha(),
        forward.get_beta(), forward, OneDnn::Attributes())};
  };
  onednn_.Run(KeyOf("activate backward", kind, count), make,
              {{SlopeNeedsInput(kind) ? DNNL_ARG_SRC : DNNL_ARG_DST, y},
               {DNNL_ARG_DIFF_DST, dy},
               {DNNL_ARG_DIFF_SRC, dx}});
}

}  // namespace lockstep
