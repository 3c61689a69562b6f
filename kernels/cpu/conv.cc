#include <cmath>

#include "kernels/cpu/cpu_kernels.h"
#include "kernels/cpu/direct_conv.h"
#include "kernels/cpu/small_image_conv.h"
#include "kernels/cpu/unfolded_conv.h"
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

  dnnl::convolution_forward::primitive_desc Forward(const OneDnn& onednn,
                                                    const dnnl::post_ops& afterwards = {}) const {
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
            OneDnn::Attributes(afterwards)};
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

// Winograd's method rounds more, and forward that opens or shuts a ReLU whose input is near 0.
// Only wide layers gain enough to be worth it.
bool MayTileForward(const ConvSpec& spec) {
  constexpr int64_t kFewestTiledChannels = 32;
  return spec.in_channels >= kFewestTiledChannels;
}

void TiledConv(const Correlation& conv, const float* x, const float* weights, const float* bias,
               float* y, Scratch& scratch, HeldWeights& held) {
  UnfoldedConvAt(WinogradConv(conv, x, weights, bias, y, scratch, held), conv, x, weights, bias, y);
}

// Null if oneDNN is the better choice.
auto* OwnKernel(const ConvSpec& spec, bool may_tile) {
  return may_tile && SuitsWinograd(spec) ? TiledConv
         : SuitsSmallImageConv(spec)     ? SmallImageConv
         : SuitsDirectConv(spec)         ? DirectConv
                                         : nullptr;
}

// Such as a step of a small recurrent layer, where oneDNN takes longer to prepare than to multiply.
bool IsSmallProduct(const ConvSpec& spec) {
  constexpr int64_t kMostRows = 16;
  constexpr int64_t kMostWeights = 1 << 15;
  return spec.is_dense() && spec.batch <= kMostRows && spec.weight_values() <= kMostWeights;
}

}  // namespace

void CpuKernels::Conv(const ConvSpec& spec, DevicePtr x, DevicePtr weights, DevicePtr bias,
                      DevicePtr y) {
  const bool is_float = !x.is_bfloat16();
  if (!is_float && lacks_bfloat16_) {
    const auto pause = held_.Pause();
    ReferenceKernels::Conv(spec, x, weights, bias, y);
    return;
  }
  if (is_float && IsSmallProduct(spec)) {
    DirectConv(Correlation::Forward(WithRowsAsPositions(spec)), x.as(), weights.as(), bias.as(),
               y.as(), scratch_, held_);
    return;
  }
  if (is_float && spec.is_dense()) {
    if (bias) CopyRows(spec.batch, spec.out_channels, bias, 0, y, spec.out_channels);
    onednn_.Multiply('N', 'T', spec.batch, spec.out_channels, spec.in_channels, x, weights,
                     bias ? 1 : 0, y);
    return;
  }
  if (auto* own = is_float ? OwnKernel(spec, MayTileForward(spec)) : nullptr) {
    own(Correlation::Forward(spec), x.as(), weights.as(), bias.as(), y.as(), scratch_, held_);
    return;
  }
  const auto make = [&]() -> OneDnn::Recipe {
    const ConvDescriptions conv(WithRowsAsPositions(spec), static_cast<bool>(bias), !is_float);
    return {conv.Forward(onednn_), DNNL_ARG_WEIGHTS, conv.plain_weights};
  };
  onednn_.Run(
      KeyOf("conv", spec, !bias, is_float), make,
      {{DNNL_ARG_SRC, x}, {DNNL_ARG_WEIGHTS, weights}, {DNNL_ARG_BIAS, bias}, {DNNL_ARG_DST, y}});
}

// The BatchNorm goes into the weights and the bias. oneDNN does the sum for each block of results
// while it is in registers.
void CpuKernels::NormalizedConv(const ConvSpec& spec, DevicePtr x, DevicePtr weights,
                                DevicePtr bias, const Normalization& norm) {
  if (x.is_bfloat16() || spec.is_dense() || OwnKernel(spec, MayTileForward(spec)) != nullptr) {
    ReferenceKernels::NormalizedConv(spec, x, weights, bias, norm);
    return;
  }
  float* offsets = scratch_.Floats(2 * norm.channels);
  float* factors = offsets + norm.channels;
  for (int64_t c = 0; c < norm.channels; ++c) {
    const double factor =
        norm.scale.as()[c] / std::sqrt(double{norm.variance.as()[c]} + norm.epsilon);
    const double offset = (bias ? double{bias.as()[c]} : 0) - norm.mean.as()[c];
    factors[c] = static_cast<float>(factor);
    offsets[c] = static_cast<float>(offset * factor + norm.shift.as()[c]);
  }
  const auto make = [&]() -> OneDnn::Recipe {
    const ConvDescriptions conv(spec, /*has_bias=*/true, /*is_bfloat16=*/false);
    dnnl::post_ops afterwards;
    if (norm.addend) afterwards.append_binary(dnnl::algorithm::binary_add, conv.y);
    return {conv.Forward(onednn_, afterwards), DNNL_ARG_WEIGHTS, conv.plain_weights,
            /*scaled_axes=*/spec.groups > 1 ? 0b11 : 0b1};
  };
  // The reordered weights depend on which BatchNorm it is.
  onednn_.Run(KeyOf("normalized conv", spec, !norm.addend, norm.variance.as()), make,
              {{DNNL_ARG_SRC, x},
               {DNNL_ARG_WEIGHTS, weights},
               {DNNL_ARG_BIAS, DevicePtr(offsets)},
               {DNNL_ARG_ATTR_MULTIPLE_POST_OP(0) | DNNL_ARG_SRC_1, norm.addend},
               {DNNL_ARG_DST, norm.x},
               {OneDnn::kFactors, DevicePtr(factors)}});
  // oneDNN's own ReLU would turn a NaN into 0.
  if (norm.rectifies) Activate(Activation::kRelu, spec.output_values(), norm.x, norm.x);
}

void CpuKernels::ConvBackwardData(const ConvSpec& spec, DevicePtr dy, DevicePtr weights,
                                  DevicePtr dx) {
  const bool is_float = !dy.is_bfloat16();
  if (!is_float && lacks_bfloat16_) {
    const auto pause = held_.Pause();
    ReferenceKernels::ConvBackwardData(spec, dy, weights, dx);
    return;
  }
  if (is_float && IsSmallProduct(spec)) {
    DirectConv(Correlation::BackwardData(WithRowsAsPositions(spec)), dy.as(), weights.as(), nullptr,
               dx.as(), scratch_, held_);
    return;
  }
  if (is_float && spec.is_dense()) {
    onednn_.Multiply('N', 'N', spec.batch, spec.in_channels, spec.out_channels, dy, weights, 0, dx);
    return;
  }
  if (is_float && spec.window.stride == kOnes) {
    const Correlation back = Correlation::BackwardData(spec);
    if (auto* own = OwnKernel(back.spec, /*may_tile=*/true)) {
      own(back, dy.as(), weights.as(), nullptr, dx.as(), scratch_, held_);
      return;
    }
  }
  const auto make = [&]() -> OneDnn::Recipe {
    const ConvDescriptions conv(WithRowsAsPositions(spec), /*has_bias=*/false, !is_float);
    const DnnlWindow& window = conv.window;
    return {
        dnnl::convolution_backward_data::primitive_desc(
            onednn_.engine(), kDirect, conv.x, conv.weights, conv.y, window.stride, window.dilation,
            window.padding, window.padding, conv.Forward(onednn_), OneDnn::Attributes()),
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
    UnfoldedBackwardWeightsOf(
        WinogradBackwardWeights(spec, x.as(), dy.as(), dweights.as(), scratch_), spec, x, dy,
        dweights, onednn_, scratch_);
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
                OneDnn::Attributes()),
            DNNL_ARG_DIFF_WEIGHTS, conv.plain_weights};
  };
  onednn_.Run(KeyOf("conv weights", spec, is_float), make,
              {{DNNL_ARG_SRC, x}, {DNNL_ARG_DIFF_DST, dy}, {DNNL_ARG_DIFF_WEIGHTS, dweights}});
}

}  // namespace lockstep
