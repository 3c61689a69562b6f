#include "kernels/cpu/cpu_kernels.h"
#include "kernels/cpu/parts.h"
#include "kernels/cpu/vector_kernels.h"

namespace lockstep {
namespace {

dnnl::pooling_forward::primitive_desc Average(const OneDnn& onednn, const PoolSpec& spec) {
  const DnnlWindow window(spec.window);
  return {onednn.engine(),
          dnnl::prop_kind::forward_training,
          dnnl::algorithm::pooling_avg_include_padding,
          ChannelsLast(spec.batch, spec.channels, window.input),
          ChannelsLast(spec.batch, spec.channels, window.output),
          window.stride,
          window.kernel,
          window.dilation,
          window.padding,
          window.padding,
          onednn.attributes()};
}

void MaxPoolBackward(const PoolSpec& spec, const int32_t* choices, const float* dy, float* dx) {
  const int64_t inputs = spec.input_values() / spec.batch;
  const int64_t outputs = spec.output_values() / spec.batch;
  InParts(spec.batch, inputs, [&](Range samples) {
    for (int64_t sample = samples.begin; sample < samples.end; ++sample) {
      float* own = dx + sample * inputs;
      std::fill_n(own, inputs, 0.0F);
      for (int64_t i = sample * outputs; i < (sample + 1) * outputs; ++i) own[choices[i]] += dy[i];
    }
  });
}

}  // namespace

void CpuKernels::Pool(const PoolSpec& spec, const PoolArrays& arrays) {
  if (spec.kind == PoolSpec::kMax) {
    const int64_t rows = spec.batch * spec.window.output()[0] * spec.window.output()[1];
    InParts(rows, spec.input_values() / rows,
            [&](Range some) { VectorMaxPool(spec, arrays, some); });
    return;
  }
  onednn_.Run(KeyOf("pool", spec), [&]() -> OneDnn::Recipe { return {Average(onednn_, spec)}; },
              {{DNNL_ARG_SRC, arrays.x}, {DNNL_ARG_DST, arrays.y}});
}

void CpuKernels::PoolBackward(const PoolSpec& spec, const PoolArrays& forward, DevicePtr dy,
                              DevicePtr dx) {
  if (spec.kind == PoolSpec::kMax) {
    MaxPoolBackward(spec, forward.choices.as<int32_t>(), dy.as(), dx.as());
    return;
  }
  const auto make = [&]() -> OneDnn::Recipe {
    const DnnlWindow window(spec.window);
    const auto hint = Average(onednn_, spec);
    return {dnnl::pooling_backward::primitive_desc(onednn_.engine(), hint.get_algorithm(),
                                                   hint.src_desc(), hint.dst_desc(), window.stride,
                                                   window.kernel, window.dilation, window.padding,
                                                   window.padding, hint, onednn_.attributes())};
  };
  onednn_.Run(KeyOf("pool backward", spec), make,
              {{DNNL_ARG_DIFF_DST, dy}, {DNNL_ARG_DIFF_SRC, dx}});
}

}  // namespace lockstep
