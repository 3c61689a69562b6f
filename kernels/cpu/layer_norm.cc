#include "kernels/cpu/cpu_kernels.h"

namespace lockstep {
namespace {

using Flags = dnnl::normalization_flags;

Flags ScaleAndShift() { return Flags::use_scale | Flags::use_shift; }

dnnl::layer_normalization_forward::primitive_desc Forward(const OneDnn& onednn,
                                                          const Normalization& norm) {
  const dnnl::memory::desc x = RowMajor({norm.rows(), norm.channels});
  return {onednn.engine(),
          dnnl::prop_kind::forward_training,
          x,
          x,
          RowMajor({norm.rows()}),
          norm.epsilon,
          ScaleAndShift(),
          OneDnn::Attributes()};
}

}  // namespace

void CpuKernels::LayerNorm(const Normalization& norm, DevicePtr y) {
  onednn_.Run(KeyOf("layer norm", norm.rows(), norm.channels, norm.epsilon),
              [&]() -> OneDnn::Recipe { return {Forward(onednn_, norm)}; },
              {{DNNL_ARG_SRC, norm.x},
               {DNNL_ARG_SCALE, norm.scale},
               {DNNL_ARG_SHIFT, norm.shift},
               {DNNL_ARG_MEAN, norm.mean},
               {DNNL_ARG_VARIANCE, norm.variance},
               {DNNL_ARG_DST, y}});
}

void CpuKernels::LayerNormBackward(const Normalization& norm,
                                   const NormalizationGradients& gradients) {
  const auto make = [&]() -> OneDnn::Recipe {
    const auto forward = Forward(onednn_, norm);
    const dnnl::memory::desc x = forward.src_desc();
    return {dnnl::layer_normalization_backward::primitive_desc(
        onednn_.engine(), dnnl::prop_kind::backward, x, x, x, RowMajor({norm.rows()}), norm.epsilon,
        ScaleAndShift(), forward, OneDnn::Attributes())};
  };
  onednn_.Run(KeyOf("layer norm backward", norm.rows(), norm.channels, norm.epsilon), make,
              {{DNNL_ARG_SRC, norm.x},
               {DNNL_ARG_SCALE, norm.scale},
               {DNNL_ARG_MEAN, norm.mean},
               {DNNL_ARG_VARIANCE, norm.variance},
               {DNNL_ARG_DIFF_DST, gradients.dy},
               {DNNL_ARG_DIFF_SRC, gradients.dx},
               {DNNL_ARG_DIFF_SCALE, gradients.dscale},
               {DNNL_ARG_DIFF_SHIFT, gradients.dshift}});
}

}  // namespace lockstep
