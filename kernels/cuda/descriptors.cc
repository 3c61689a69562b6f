#include "kernels/cuda/descriptors.h"

#include <utility>

namespace lockstep::cuda {
namespace {

using Ints = std::vector<int>;

// cuDNN has two and three spatial axes.
Ints Axes(const Window& window, const Dims& dims, Errors& errors, Ints leading = {}) {
  for (int i = window.is_flat() ? 1 : 0; i < 3; ++i) leading.push_back(errors.Narrow(dims[i]));
  return leading;
}

TensorDescriptor Tensor(cudnnTensorFormat_t format, const Ints& sizes, Errors& errors,
                        cudnnDataType_t type = CUDNN_DATA_FLOAT) {
  int64_t values = 1;
  for (const int size : sizes) values = int64_t{errors.Narrow(values * size)};
  TensorDescriptor tensor =
      Create(errors, cudnnCreateTensorDescriptor, cudnnDestroyTensorDescriptor);

  Ints strides(sizes.size());
  int stride = 1;
  const bool channels_last = format == CUDNN_TENSOR_NHWC;
  if (channels_last) strides[1] = std::exchange(stride, sizes[1]);
  for (size_t i = sizes.size(); errors.ok() && i-- > 0;) {
    if (i != 1 || !channels_last) strides[i] = std::exchange(stride, stride * sizes[i]);
  }
  if (errors.ok())
    errors.Check(cudnnSetTensorNdDescriptor(tensor.get(), type, static_cast<int>(sizes.size()),
                                            sizes.data(), strides.data()));
  return tensor;
}

TensorDescriptor Activations(int64_t batch, int64_t channels, const Window& window,
                             const Dims& positions, Errors& errors,
                             cudnnDataType_t type = CUDNN_DATA_FLOAT) {
  return Tensor(CUDNN_TENSOR_NHWC,
                Axes(window, positions, errors, {errors.Narrow(batch), errors.Narrow(channels)}),
                errors, type);
}

}  // namespace

ConvDescriptors::ConvDescriptors(const ConvSpec& spec, cudnnMathType_t math, Errors& errors,
                                 cudnnDataType_t type)
    : x(Activations(spec.batch, spec.in_channels, spec.window, spec.window.input, errors, type)),
      y(Activations(spec.batch, spec.out_channels, spec.window, spec.window.output(), errors,
                    type)),
      filter(Create(errors, cudnnCreateFilterDescriptor, cudnnDestroyFilterDescriptor)),
      conv(Create(errors, cudnnCreateConvolutionDescriptor, cudnnDestroyConvolutionDescriptor)) {
  const Window& window = spec.window;
  const Ints sizes =
      Axes(window, window.kernel, errors,
           {errors.Narrow(spec.out_channels), errors.Narrow(spec.in_channels / spec.groups)});
  const int rank = static_cast<int>(sizes.size());
  if (!errors.ok()) return;
  errors.Check(
      cudnnSetFilterNdDescriptor(filter.get(), type, CUDNN_TENSOR_NHWC, rank, sizes.data()));
  errors.Check(cudnnSetConvolutionNdDescriptor(
      conv.get(), rank - 2, Axes(window, window.padding, errors).data(),
      Axes(window, window.stride, errors).data(), Axes(window, window.dilation, errors).data(),
      CUDNN_CROSS_CORRELATION, CUDNN_DATA_FLOAT));
  errors.Check(cudnnSetConvolutionGroupCount(conv.get(), errors.Narrow(spec.groups)));
  errors.Check(cudnnSetConvolutionMathType(conv.get(), math));
}

PoolDescriptors::PoolDescriptors(const PoolSpec& spec, Errors& errors)
    : x(Activations(spec.batch, spec.channels, spec.window, spec.window.input, errors)),
      y(Activations(spec.batch, spec.channels, spec.window, spec.window.output(), errors)),
      pool(Create(errors, cudnnCreatePoolingDescriptor, cudnnDestroyPoolingDescriptor)) {
  const Window& window = spec.window;
  const Ints kernel = Axes(window, window.kernel, errors);
  if (!errors.ok()) return;
  errors.Check(cudnnSetPoolingNdDescriptor(
      pool.get(),
      spec.kind == PoolSpec::kMax ? CUDNN_POOLING_MAX_DETERMINISTIC
                                  : CUDNN_POOLING_AVERAGE_COUNT_INCLUDE_PADDING,
      CUDNN_PROPAGATE_NAN, static_cast<int>(kernel.size()), kernel.data(),
      Axes(window, window.padding, errors).data(), Axes(window, window.stride, errors).data()));
}

BatchNormDescriptors::BatchNormDescriptors(const Normalization& norm, Errors& errors)
    : x(Activations(norm.batch, norm.channels, Window(), {1, norm.positions, 1}, errors)),
      channels(Create(errors, cudnnCreateTensorDescriptor, cudnnDestroyTensorDescriptor)) {
  if (errors.ok())
    errors.Check(cudnnDeriveBNTensorDescriptor(channels.get(), x.get(), CUDNN_BATCHNORM_SPATIAL));
}

RnnDescriptors::RnnDescriptors(const SequenceSpec& spec, cudnnMathType_t math,
                               cudnnDropoutDescriptor_t no_dropout, Errors& errors)
    : rnn(Create(errors, cudnnCreateRNNDescriptor, cudnnDestroyRNNDescriptor)),
      x(Create(errors, cudnnCreateRNNDataDescriptor, cudnnDestroyRNNDataDescriptor)),
      y(Create(errors, cudnnCreateRNNDataDescriptor, cudnnDestroyRNNDataDescriptor)) {
  const int features = errors.Narrow(spec.from_input.in_channels);
  const int hidden = errors.Narrow(spec.from_state.in_channels);
  const int batch = errors.Narrow(spec.batch);
  const Ints lengths(batch, errors.Narrow(spec.steps));
  state = Tensor(CUDNN_TENSOR_NCHW, {1, batch, hidden}, errors);
  if (!errors.ok()) return;
  errors.Check(cudnnSetRNNDescriptor_v8(
      rnn.get(), CUDNN_RNN_ALGO_STANDARD, spec.kind == CellStep::kLstm ? CUDNN_LSTM : CUDNN_GRU,
      CUDNN_RNN_DOUBLE_BIAS, CUDNN_UNIDIRECTIONAL, CUDNN_LINEAR_INPUT, CUDNN_DATA_FLOAT,
      CUDNN_DATA_FLOAT, math, features, hidden,
      /*projSize=*/hidden, /*numLayers=*/1, no_dropout, CUDNN_RNN_PADDED_IO_DISABLED));
  for (const auto& [data, width] : {std::pair(x.get(), features), {y.get(), hidden}}) {
    errors.Check(cudnnSetRNNDataDescriptor(data, CUDNN_DATA_FLOAT,
                                           CUDNN_RNN_DATA_LAYOUT_SEQ_MAJOR_PACKED, lengths[0],
                                           batch, width, lengths.data(), nullptr));
  }
}

}  // namespace lockstep::cuda
