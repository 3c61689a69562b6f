#include "kernels/cpu/cpu_kernels.h"
#include "kernels/cpu/direct_conv.h"
#include "kernels/cpu/unfolded_weights.h"
#include "kernels/cpu/winograd.h"

namespace lockstep {
namespace {

using dnnl::memory;

constexpr auto kDirect = dnnl::algorithm::convolution_direct;

// The rows of a dense layer become the positions of one sample, which oneDNN takes in blocks.
ConvSpec WithRowsAsPositions(ConvSpec spec) {
  if (spec.is_dense()) spec.window.input[2] = std::exchange(spec.batch, 1);
  return spec;
}

struct ConvDescriptions {
  ConvDescriptions(const ConvSpec& spec, bool has_bias, bool is_bfloat16)
      : type(is_bfloat16 ? memory::data_type::bf16 : memory::data_type::f32),
        window(spec.window),
        x(ChannelsLast(spec.batch, spec.in_channels, window.input, type)),
        y(ChannelsLast(spec.batch, spec.out_channels, window.output, type)),
        bias(has_bias ? RowMajor({spec.out_channels}) : memory::desc()) {
    memory::dims sizes = {spec.out_channels / spec.groups, spec.in_channels / spec.groups};
    if (spec.groups > 1) sizes.insert(sizes.begin(), spec.groups);
    sizes.insert(sizes.end(), window.kernel.begin(), window.kernel.end());
    plain_weights = RowMajor(sizes);
    weights = memory::desc(sizes, type, memory::format_tag::any);
    dweights = memory::desc(sizes, memory::data_type::f32, memory::format_tag::any);
  }

  dnnl::convolution_forward::primitive_desc Forward(const OneDnn& onednn) const {
    return {onednn.engine(),
            dnnl::prop_kind::forward_training,
            kDirect,
            x,
            weights,
            bias,
            y,
            window.stride,
            window.dilation,
            window.padding,
            window.padding,
            onednn.attributes()};
  }

  memory::data_type type;
  DnnlWindow window;
  memory::desc x;
  memory::desc y;
  memory::desc bias;
  memory::desc weights;
  memory::desc dweights;
  memory::desc plain_weights;
};

// Returns false, and does nothing, if oneDNN is the better choice.
bool RunOwn(const Correlation& conv, bool may_tile, DevicePtr x, DevicePtr weights, DevicePtr bias,
            DevicePtr y, Scratch& scratch) {
  const auto kernel = may_tile && SuitsWinograd(conv.spec) ? WinogradConv
                      : SuitsDirectConv(conv.spec)         ? DirectConv
                                                           : nullptr;
  if (kernel != nullptr) kernel(conv, x.as(), weights.as(), bias.as(), y.as(), scratch);
  return kernel != nullptr;
}

}  // namespace

void CpuKernels::Conv(const ConvSpec& spec, DevicePtr x, DevicePtr weights, DevicePtr bias,
                      DevicePtr y) {
  const bool is_float = !x.is_bfloat16();
  if (!is_float && lacks_bfloat16_) {
    ReferenceKernels::Conv(spec, x, weights, bias, y);
    return;
  }
  if (is_float && spec.is_dense()) {
    if (bias) CopyRows(spec.batch, spec.out_channels, bias, 0, y, spec.out_channels);
    onednn_.Multiply('N', 'T', spec.batch, spec.out_channels, spec.in_channels, x, weights,
                     bias ? 1 : 0, y);
    return;
  }
  // Winograd's method rounds more, and forward that opens or shuts a ReLU whose input is near 0.
  // Only wide layers gain enough to be worth it.
  constexpr int64_t kFewestTiledChannels = 32;
  const bool may_tile = spec.in_channels >= kFewestTiledChannels;
  if (is_float && RunOwn(Correlation::Forward(spec), may_tile, x, weights, bias, y, scratch_))
    return;
  const auto make = [&]() -> OneDnn::Recipe {
    const ConvDescriptions conv(WithRowsAsPositions(spec), static_cast<bool>(bias), !is_float);
    return {conv.Forward(onednn_), DNNL_ARG_WEIGHTS, conv.plain_weights};
  };
  onednn_.Run(
      KeyOf("conv", spec, !bias, is_float), make,
      {{DNNL_ARG_SRC, x}, {DNNL_ARG_WEIGHTS, weights}, {DNNL_ARG_BIAS, bias}, {DNNL_ARG_DST, y}});
}

void CpuKernels::ConvBackwardData(const ConvSpec& spec, DevicePtr dy, DevicePtr weights,
                                  DevicePtr dx) {
  const bool is_float = !dy.is_bfloat16();
  if (!is_float && lacks_bfloat16_) {
    ReferenceKernels::ConvBackwardData(spec, dy, weights, dx);
    return;
  }
  if (is_float && spec.is_dense()) {
    onednn_.Multiply('N', 'N', spec.batch, spec.in_channels, spec.out_channels, dy, weights, 0, dx);
    return;
  }
  if (is_float && spec.window.stride == kOnes &&
      RunOwn(Correlation::BackwardData(spec), /*may_tile=*/true, dy, weights, {}, dx, scratch_))
    return;
  const auto make = [&]() -> OneDnn::Recipe {
    const ConvDescriptions conv(WithRowsAsPositions(spec), /*has_bias=*/false, !is_float);
    const DnnlWindow& window = conv.window;
    return {
        dnnl::convolution_backward_data::primitive_desc(
            onednn_.engine(), kDirect, conv.x, conv.weights, conv.y, window.stride, window.dilation,
            window.padding, window.padding, conv.Forward(onednn_), onednn_.attributes()),
        DNNL_ARG_WEIGHTS, conv.plain_weights};
  };
  onednn_.Run(KeyOf("conv data", spec, is_float), make,
              {{DNNL_ARG_DIFF_DST, dy}, {DNNL_ARG_WEIGHTS, weights}, {DNNL_ARG_DIFF_SRC, dx}});
}

void CpuKernels::ConvBackwardWeights(const ConvSpec& spec, DevicePtr x, DevicePtr dy,
                                     DevicePtr dweights, DevicePtr dbias) {
  const bool is_float = !x.is_bfloat16();
  if (!is_float && lacks_bfloat16_) {
    ReferenceKernels::ConvBackwardWeights(spec, x, dy, dweights, dbias);
    return;
  }
  if (dbias) SumRows(spec.output_values() / spec.out_channels, spec.out_channels, dy, dbias);
  if (is_float && spec.is_dense()) {
    onednn_.Multiply('T', 'N', spec.out_channels, spec.in_channels, spec.batch, dy, x, 0, dweights);
    return;
  }
  if (is_float && SuitsWinograd(spec)) {
    WinogradBackwardWeights(spec, x.as(), dy.as(), dweights.as(), scratch_);
    return;
  }
  if (is_float && SuitsUnfolding(spec)) {
    UnfoldedBackwardWeights(spec, x, dy, dweights, onednn_, scratch_);
    return;
  }
  const auto make = [&]() -> OneDnn::Recipe {
    const ConvDescriptions conv(WithRowsAsPositions(spec), /*has_bias=*/false, !is_float);
    const DnnlWindow& window = conv.window;
    return {dnnl::convolution_backward_weights::primitive_desc(
                onednn_.engine(), kDirect, conv.x, conv.dweights, conv.y, window.stride,
                window.dilation, window.padding, window.padding, conv.Forward(onednn_),
                onednn_.attributes()),
            DNNL_ARG_DIFF_WEIGHTS, conv.plain_weights};
  };
  onednn_.Run(KeyOf("conv weights", spec, is_float), make,
              {{DNNL_ARG_SRC, x}, {DNNL_ARG_DIFF_DST, dy}, {DNNL_ARG_DIFF_WEIGHTS, dweights}});
}

}  // namespace lockstep
