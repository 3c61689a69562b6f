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
          OneDnn::Attributes()};
}

void AddTo(float& sum, float term) { sum += term; }
void AddTo(Bfloat16& sum, float term) { sum = Bfloat16::Of(sum + term); }

template <typename T>
void MaxPoolBackward(const PoolSpec& spec, const int32_t* choices, const T* dy, T* dx) {
  const int64_t inputs = spec.input_values() / spec.batch;
  const int64_t outputs = spec.output_values() / spec.batch;
  InParts(spec.batch, inputs, [&](Range samples) {
    for (int64_t sample = samples.begin; sample < samples.end; ++sample) {
      T* own = dx + sample * inputs;
      std::fill_n(own, inputs, T{});
      for (int64_t i = sample * outputs; i < (sample + 1) * outputs; ++i)
        AddTo(own[choices[i]], dy[i]);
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
  if (arrays.x.is_bfloat16()) {
    ReferenceKernels::Pool(spec, arrays);
    return;
  }
  onednn_.Run(KeyOf("pool", spec), [&]() -> OneDnn::Recipe { return {Average(onednn_, spec)}; },
              {{DNNL_ARG_SRC, arrays.x}, {DNNL_ARG_DST, arrays.y}});
}

void CpuKernels::PoolBackward(const PoolSpec& spec, const PoolArrays& forward, DevicePtr dy,
                              DevicePtr dx) {
  if (spec.kind == PoolSpec::kMax) {
    const int32_t* choices = forward.choices.as<int32_t>();
    dy.is_bfloat16() ? MaxPoolBackward(spec, choices, dy.as<Bfloat16>(), dx.as<Bfloat16>())
                     : MaxPoolBackward(spec, choices, dy.as(), dx.as());
    return;
  }
  if (dy.is_bfloat16()) {
    ReferenceKernels::PoolBackward(spec, forward, dy, dx);
    return;
  }
  const auto make = [&]() -> OneDnn::Recipe {
    const DnnlWindow window(spec.window);
    const auto hint = Average(onednn_, spec);
    return {dnnl::pooling_backward::primitive_desc(onednn_.engine(), hint.get_algorithm(),
                                                   hint.src_desc(), hint.dst_desc(), window.stride,
                                                   window.kernel, window.dilation, window.padding,
                                                   window.padding, hint, OneDnn::Attributes())};
  };
  onednn_.Run(KeyOf("pool backward", spec), make,
              {{DNNL_ARG_DIFF_DST, dy}, {DNNL_ARG_DIFF_SRC, dx}});
}

}  // namespace lockstep
