// Lockstep's specs as cuDNN's descriptors. Making them needs no GPU. Failures go to `errors`.

#pragma once

#include <vector>

#include "kernels/cuda/errors.h"
#include "kernels/specs.h"

namespace lockstep::cuda {

using TensorDescriptor = Owned<cudnnTensorDescriptor_t>;

// cuDNN's default allows TF32.
inline cudnnMathType_t MathType(bool allows_tf32) {
  return allows_tf32 ? CUDNN_DEFAULT_MATH : CUDNN_FMA_MATH;
}

// Filters have their channels last, as activations do: [out, kernel..., in]. Whatever the `type` of
// the arrays, products are summed in float.
struct ConvDescriptors {
  ConvDescriptors(const ConvSpec& spec, cudnnMathType_t math, Errors& errors,
                  cudnnDataType_t type = CUDNN_DATA_FLOAT);

  TensorDescriptor x;
  TensorDescriptor y;
  Owned<cudnnFilterDescriptor_t> filter;
  Owned<cudnnConvolutionDescriptor_t> conv;
};

struct PoolDescriptors {
  PoolDescriptors(const PoolSpec& spec, Errors& errors);

  TensorDescriptor x;
  TensorDescriptor y;
  Owned<cudnnPoolingDescriptor_t> pool;
};

struct BatchNormDescriptors {
  BatchNormDescriptors(const Normalization& norm, Errors& errors);

  TensorDescriptor x;
  TensorDescriptor channels;
};

// One layer in one direction. Sequences have time first.
struct RnnDescriptors {
  // cuDNN has LSTM and GRU with dense products and tanh.
  static bool Supports(const SequenceSpec& spec) {
    return spec.from_input.is_dense() && spec.from_state.is_dense() &&
           spec.activation == Activation::kTanh && !spec.is_ragged;
  }

  RnnDescriptors(const SequenceSpec& spec, cudnnMathType_t math,
                 cudnnDropoutDescriptor_t no_dropout, Errors& errors);

  Owned<cudnnRNNDescriptor_t> rnn;
  Owned<cudnnRNNDataDescriptor_t> x;
  Owned<cudnnRNNDataDescriptor_t> y;
  TensorDescriptor state;
};

}  // namespace lockstep::cuda
