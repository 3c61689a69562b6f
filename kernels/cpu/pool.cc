#include "kernels/cpu/cpu_kernels.h"

namespace lockstep {
namespace {

dnnl::pooling_forward::primitive_desc Forward(const OneDnn& onednn, const PoolSpec& spec) {
  const DnnlWindow window(spec.window);
  dnnl::pooling_forward::primitive_desc forward(
      onednn.engine(), dnnl::prop_kind::forward_training,
      spec.kind == PoolSpec::kMax ? dnnl::algorithm::pooling_max
                                  : dnnl::algorithm::pooling_avg_include_padding,
      ChannelsLast(spec.batch, spec.channels, window.input),
      ChannelsLast(spec.batch, spec.channels, window.output), window.stride, window.kernel,
      window.dilation, window.padding, window.padding, onednn.attributes());
  if (forward.workspace_desc().get_size() > spec.output_values() * sizeof(float)) {
    throw std::length_error("pooling wants a workspace larger than its output");
  }
  return forward;
}

}  // namespace

void CpuKernels::Pool(const PoolSpec& spec, const PoolArrays& arrays) {
  const auto [x, y, choices] = arrays;
  onednn_.Run(KeyOf("pool", spec), [&]() -> OneDnn::Recipe { return {Forward(onednn_, spec)}; },
              {{DNNL_ARG_SRC, x},
               {DNNL_ARG_DST, y},
               {DNNL_ARG_WORKSPACE, spec.kind == PoolSpec::kMax ? choices : DevicePtr()}});
}

void CpuKernels::PoolBackward(const PoolSpec& spec, const PoolArrays& forward, DevicePtr dy,
                              DevicePtr dx) {
  const DevicePtr choices = forward.choices;
  const auto make = [&]() -> OneDnn::Recipe {
    const DnnlWindow window(spec.window);
    const auto hint = Forward(onednn_, spec);
    return {dnnl::pooling_backward::primitive_desc(onednn_.engine(), hint.get_algorithm(),
                                                   hint.src_desc(), hint.dst_desc(), window.stride,
                                                   window.kernel, window.dilation, window.padding,
                                                   window.padding, hint, onednn_.attributes())};
  };
  onednn_.Run(KeyOf("pool backward", spec), make,
              {{DNNL_ARG_DIFF_DST, dy},
               {DNNL_ARG_DIFF_SRC, dx},
               {DNNL_ARG_WORKSPACE, spec.kind == PoolSpec::kMax ? choices : DevicePtr()}});
}

}  // namespace lockstep
