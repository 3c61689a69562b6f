#include "kernels/cpu/cpu_kernels.h"

namespace lockstep {
namespace {

using Flags = dnnl::normalization_flags;

Flags ScaleAndShift() { return Flags::use_scale | Flags::use_shift; }

std::string NormalizationKey(std::string_view operation, const Normalization& norm) {
  return KeyOf(operation, norm.batch, norm.positions, norm.channels, norm.epsilon);
}

dnnl::batch_normalization_forward::primitive_desc BatchForward(const OneDnn& onednn,
                                                               const Normalization& norm,
                                                               bool training) {
  const dnnl::memory::desc x = ChannelsLast(norm.batch, norm.channels, {1, norm.positions});
  return {onednn.engine(),
          training ? dnnl::prop_kind::forward_training : dnnl::prop_kind::forward_inference,
          x,
          x,
          norm.epsilon,
          training ? ScaleAndShift() : ScaleAndShift() | Flags::use_global_stats,
          onednn.attributes()};
}

dnnl::layer_normalization_forward::primitive_desc LayerForward(const OneDnn& onednn,
                                                               const Normalization& norm) {
  const dnnl::memory::desc x = RowMajor({norm.rows(), norm.channels});
  return {onednn.engine(),
          dnnl::prop_kind::forward_training,
          x,
          x,
          RowMajor({norm.rows()}),
          norm.epsilon,
          ScaleAndShift(),
          onednn.attributes()};
}

void RunForward(OneDnn& onednn, std::string_view operation, const Normalization& norm, DevicePtr y,
                absl::FunctionRef<OneDnn::Recipe()> make) {
  onednn.Run(NormalizationKey(operation, norm), make,
             {{DNNL_ARG_SRC, norm.x},
              {DNNL_ARG_SCALE, norm.scale},
              {DNNL_ARG_SHIFT, norm.shift},
              {DNNL_ARG_MEAN, norm.mean},
              {DNNL_ARG_VARIANCE, norm.variance},
              {DNNL_ARG_DST, y}});
}

void RunBackward(OneDnn& onednn, std::string_view operation, const Normalization& norm,
                 const NormalizationGradients& gradients,
                 absl::FunctionRef<OneDnn::Recipe()> make) {
  onednn.Run(NormalizationKey(operation, norm), make,
             {{DNNL_ARG_SRC, norm.x},
              {DNNL_ARG_SCALE, norm.scale},
              {DNNL_ARG_MEAN, norm.mean},
              {DNNL_ARG_VARIANCE, norm.variance},
              {DNNL_ARG_DIFF_DST, gradients.dy},
              {DNNL_ARG_DIFF_SRC, gradients.dx},
              {DNNL_ARG_DIFF_SCALE, gradients.dscale},
              {DNNL_ARG_DIFF_SHIFT, gradients.dshift}});
}

}  // namespace

void CpuKernels::BatchNorm(const Normalization& norm, bool training, DevicePtr y) {
  RunForward(onednn_, training ? "batch norm" : "batch norm inference", norm, y,
             [&]() -> OneDnn::Recipe { return {BatchForward(onednn_, norm, training)}; });
}

void CpuKernels::BatchNormBackward(const Normalization& norm,
                                   const NormalizationGradients& gradients) {
  RunBackward(onednn_, "batch norm backward", norm, gradients, [&]() -> OneDnn::Recipe {
    const auto forward = BatchForward(onednn_, norm, true);
    const dnnl::memory::desc x = forward.src_desc();
    return {dnnl::batch_normalization_backward::primitive_desc(
        onednn_.engine(), dnnl::prop_kind::backward, x, x, x, norm.epsilon, ScaleAndShift(),
        forward, onednn_.attributes())};
  });
}

void CpuKernels::LayerNorm(const Normalization& norm, DevicePtr y) {
  RunForward(onednn_, "layer norm", norm, y,
             [&]() -> OneDnn::Recipe { return {LayerForward(onednn_, norm)}; });
}

void CpuKernels::LayerNormBackward(const Normalization& norm,
                                   const NormalizationGradients& gradients) {
  RunBackward(onednn_, "layer norm backward", norm, gradients, [&]() -> OneDnn::Recipe {
    const auto forward = LayerForward(onednn_, norm);
    const dnnl::memory::desc x = forward.src_desc();
    return {dnnl::layer_normalization_backward::primitive_desc(
        onednn_.engine(), dnnl::prop_kind::backward, x, x, x, RowMajor({norm.rows()}), norm.epsilon,
        ScaleAndShift(), forward, onednn_.attributes())};
  });
}

}  // namespace lockstep
