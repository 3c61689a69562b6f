#include "kernels/cpu/cpu_kernels.h"

namespace lockstep {
namespace {

dnnl::eltwise_forward::primitive_desc Forward(const OneDnn& onednn, Activation kind,
                                              int64_t count) {
  const dnnl::algorithm algorithm =
      kind == Activation::kRelu   ? dnnl::algorithm::eltwise_relu_use_dst_for_bwd
      : kind == Activation::kTanh ? dnnl::algorithm::eltwise_tanh_use_dst_for_bwd
                                  : dnnl::algorithm::eltwise_logistic_use_dst_for_bwd;
  return {onednn.engine(),
          dnnl::prop_kind::forward_training,
          algorithm,
          RowMajor({count}),
          RowMajor({count}),
          0.0F,
          0.0F,
          onednn.attributes()};
}

}  // namespace

void CpuKernels::Activate(Activation kind, int64_t count, DevicePtr x, DevicePtr y) {
  onednn_.Run(KeyOf("activate", kind, count),
              [&]() -> OneDnn::Recipe { return {Forward(onednn_, kind, count)}; },
              {{DNNL_ARG_SRC, x}, {DNNL_ARG_DST, y}});
}

void CpuKernels::ActivateBackward(Activation kind, int64_t count, DevicePtr y, DevicePtr dy,
                                  DevicePtr dx) {
  const auto make = [&]() -> OneDnn::Recipe {
    const auto forward = Forward(onednn_, kind, count);
    const dnnl::memory::desc all = RowMajor({count});
    return {dnnl::eltwise_backward::primitive_desc(onednn_.engine(), forward.get_algorithm(), all,
                                                   all, all, 0.0F, 0.0F, forward,
                                                   onednn_.attributes())};
  };
  onednn_.Run(KeyOf("activate backward", kind, count), make,
              {{DNNL_ARG_DST, y}, {DNNL_ARG_DIFF_DST, dy}, {DNNL_ARG_DIFF_SRC, dx}});
}

}  // namespace lockstep
