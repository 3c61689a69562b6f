// cuDNN's convolutions and their heuristics.

#include <algorithm>

#include "kernels/reference/window.h"
#include "tests/kernels/cuda/doubles/cudnn_call.h"
#include "tests/kernels/cuda/doubles/loops.h"

namespace lockstep::doubles {
namespace {

enum Pass : uint8_t { kForward, kBackwardData, kBackwardFilter };

struct Algorithm {
  int number;
  bool is_deterministic;
  size_t workspace_bytes;
};

// Fastest first. Each list starts with some that a deterministic job must pass over.
const std::array<std::vector<Algorithm>, 3> kAlgorithms = {
    {{{CUDNN_CONVOLUTION_FWD_ALGO_WINOGRAD_NONFUSED, true, 0},
      {CUDNN_CONVOLUTION_FWD_ALGO_GEMM, true, size_t{3} << 30},
      {CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM, true, 1000},
      {CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM, true, 0}},
     {{CUDNN_CONVOLUTION_BWD_DATA_ALGO_FFT_TILING, true, 0},
      {CUDNN_CONVOLUTION_BWD_DATA_ALGO_0, false, 0},
      {CUDNN_CONVOLUTION_BWD_DATA_ALGO_1, true, 52}},
     {{CUDNN_CONVOLUTION_BWD_FILTER_ALGO_WINOGRAD_NONFUSED, true, 0},
      {CUDNN_CONVOLUTION_BWD_FILTER_ALGO_0, false, 0},
      {CUDNN_CONVOLUTION_BWD_FILTER_ALGO_3, false, 16},
      {CUDNN_CONVOLUTION_BWD_FILTER_ALGO_1, true, 5 << 20}}}};

struct Convolution {
  Convolution(Pass of, cudnnTensorDescriptor_t x_descriptor, cudnnFilterDescriptor_t filter,
              cudnnConvolutionDescriptor_t conv, cudnnTensorDescriptor_t y_descriptor)
      : pass(of) {
    std::array<int, 5> sizes{};
    std::array<int, 3> padding{};
    std::array<int, 3> stride{};
    std::array<int, 3> dilation{};
    int rank = 0;
    int axes = 0;
    int groups = 0;
    cudnnDataType_t type{};
    cudnnDataType_t compute_type{};
    cudnnTensorFormat_t format{};
    cudnnConvolutionMode_t mode{};
    RequireSuccess(cudnnGetFilterNdDescriptor(filter, 5, &type, &format, &rank, sizes.data()));
    RequireSuccess(cudnnGetConvolutionNdDescriptor(conv, 3, &axes, padding.data(), stride.data(),
                                                   dilation.data(), &mode, &compute_type));
    RequireSuccess(cudnnGetConvolutionGroupCount(conv, &groups));
    RequireSuccess(cudnnGetConvolutionMathType(conv, &math));
    const Tensor x(x_descriptor, type);
    const Tensor y(y_descriptor, type);
    is_bfloat16 = type == CUDNN_DATA_BFLOAT16;
    Require((type == CUDNN_DATA_FLOAT || is_bfloat16) && compute_type == CUDNN_DATA_FLOAT &&
                format == CUDNN_TENSOR_NHWC && mode == CUDNN_CROSS_CORRELATION &&
                math != CUDNN_TENSOR_OP_MATH_ALLOW_CONVERSION,
            "a convolution is a cross-correlation in float, with channels last");
    spec = {x.batch,
            x.channels,
            y.channels,
            groups,
            {x.positions, LastAxes(&sizes[2], axes, 1), LastAxes(stride.data(), axes, 1),
             LastAxes(padding.data(), axes, 0), LastAxes(dilation.data(), axes, 1)}};
    Require(x.axes == axes && y.axes == axes && rank == axes + 2 && x.batch == y.batch &&
                sizes[0] == y.channels && int64_t{sizes[1]} * groups == x.channels &&
                y.positions == spec.window.output(),
            "a convolution's descriptors fit each other");
  }

  // As cuDNN may, it has no deterministic gradients for a dilated window in three dimensions.
  bool Supports(const Algorithm& algorithm) const {
    return pass == kForward || !algorithm.is_deterministic || spec.window.is_flat() ||
           spec.window.dilation == kOnes;
  }

  const Algorithm& Find(int number) const {
    const auto found = std::ranges::find(kAlgorithms[pass], number, &Algorithm::number);
    Require(found != kAlgorithms[pass].end() && Supports(*found), "an algorithm was offered");
    return *found;
  }

  // It depends on the math type, and does not grow with the batch.
  size_t WorkspaceBytes(int number) const {
    return Find(number).workspace_bytes * (math == CUDNN_TENSOR_OP_MATH ? 2 : 1) *
           (1 + spec.batch % 2);
  }

  // An offer's math type is the default even when FMA_MATH was asked for.
  template <typename Offer>
  cudnnStatus_t Offers(int most, int* count, Offer* offers) const {
    *count = 0;
    for (const Algorithm& algorithm : kAlgorithms[pass]) {
      for (const cudnnMathType_t offered : {CUDNN_TENSOR_OP_MATH, CUDNN_DEFAULT_MATH}) {
        if (*count == most || (offered == CUDNN_TENSOR_OP_MATH && math == CUDNN_FMA_MATH)) continue;
        offers[(*count)++] = {
            static_cast<decltype(Offer::algo)>(algorithm.number),
            Supports(algorithm) ? CUDNN_STATUS_SUCCESS : CUDNN_STATUS_NOT_SUPPORTED,
            -1,
            algorithm.workspace_bytes,
            algorithm.is_deterministic ? CUDNN_DETERMINISTIC : CUDNN_NON_DETERMINISTIC,
            offered};
      }
    }
    return CUDNN_STATUS_SUCCESS;
  }

  // The arrays are x, the filter and y, or their gradients. The pass says which one is written.
  void Compute(std::array<float*, 3> arrays, std::array<int64_t, 3> sizes, int written) const {
    std::array<std::vector<float>, 3> rounded;
    for (int i = 0; i < 3; ++i) {
      if (i == written) {
        std::fill_n(arrays[i], sizes[i], 0.0F);
      } else if (math != CUDNN_FMA_MATH) {
        rounded[i] = Factors(arrays[i], sizes[i], /*tf32=*/true);
        arrays[i] = rounded[i].data();
      }
    }
    const int64_t group_in = spec.in_channels / spec.groups;
    const int64_t group_out = spec.out_channels / spec.groups;
    const int64_t filter_values = Volume(spec.window.kernel) * group_in;
    std::vector<std::array<int64_t, 3>> taps;
    ForEachTap(spec.batch, spec.window, [&](int64_t output, int64_t tap, int64_t input) {
      taps.push_back({input * spec.in_channels, tap * group_in, output * spec.out_channels});
    });
    for (int64_t out = 0; out < spec.out_channels; ++out) {
      float* x = arrays[0] + out / group_out * group_in;
      float* w = arrays[1] + out * filter_values;
      float* y = arrays[2] + out;
      for (const auto [at_x, at_w, at_y] : taps) {
        if (pass == kForward) y[at_y] += Dot(group_in, x + at_x, w + at_w);
        if (pass == kBackwardData) AddMultiple(group_in, y[at_y], w + at_w, x + at_x);
        if (pass == kBackwardFilter) AddMultiple(group_in, y[at_y], x + at_x, w + at_w);
      }
    }
  }

  void ComputeInBfloat16(std::array<float*, 3> arrays, std::array<int64_t, 3> sizes,
                         int written) const {
    const auto halves = [&](int i) { return reinterpret_cast<Bfloat16*>(arrays[i]); };
    std::array<std::vector<float>, 3> wide;
    for (int i = 0; i < 3; ++i) wide[i].assign(halves(i), halves(i) + sizes[i]);
    Compute({wide[0].data(), wide[1].data(), wide[2].data()}, sizes, written);
    std::ranges::transform(wide[written], halves(written), Bfloat16::Of);
  }

  cudnnStatus_t Run(cudnnHandle_t handle, const void* alpha, const void* beta, int algorithm,
                    std::array<const void*, 3> given, void* workspace, size_t bytes) const {
    constexpr std::array kNames = {"ConvolutionForward", "ConvolutionBackwardData",
                                   "ConvolutionBackwardFilter"};
    CudnnCall call(handle, kNames[pass], algorithm);
    CudnnCall::RequireOverwriting(alpha, beta);
    const std::array sizes = {spec.input_values(), spec.weight_values(), spec.output_values()};
    const int written = (pass + 2) % 3;
    const auto floats = [&](int i) { return is_bfloat16 ? (sizes[i] + 1) / 2 : sizes[i]; };
    std::array<float*, 3> arrays{};
    for (const int i : {(written + 1) % 3, (written + 2) % 3})
      arrays[i] = call.Array(given[i], floats(i)).as();
    arrays[written] = call.Output(const_cast<void*>(given[written]), floats(written)).as();
    call.Workspace(workspace, bytes, WorkspaceBytes(algorithm));
    if (!Find(algorithm).is_deterministic) call.MakeUnsteady();
    return call.Run([=, *this] {
      is_bfloat16 ? ComputeInBfloat16(arrays, sizes, written) : Compute(arrays, sizes, written);
    });
  }

  Pass pass;
  ConvSpec spec;
  cudnnMathType_t math{};
  bool is_bfloat16 = false;
};

}  // namespace
}  // namespace lockstep::doubles

using lockstep::doubles::Convolution;
using lockstep::doubles::kBackwardData;
using lockstep::doubles::kBackwardFilter;
using lockstep::doubles::kForward;
using ConvDescriptor = cudnnConvolutionDescriptor_t;
using FilterDescriptor = cudnnFilterDescriptor_t;
using TensorDescriptor = cudnnTensorDescriptor_t;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
cudnnStatus_t cudnnGetConvolutionForwardAlgorithm_v7(cudnnHandle_t /*handle*/, TensorDescriptor x,
                                                     FilterDescriptor w, ConvDescriptor conv,
                                                     TensorDescriptor y, int most, int* count,
                                                     cudnnConvolutionFwdAlgoPerf_t* offers) {
  return Convolution(kForward, x, w, conv, y).Offers(most, count, offers);
}

cudnnStatus_t cudnnGetConvolutionBackwardDataAlgorithm_v7(
    cudnnHandle_t /*handle*/, FilterDescriptor w, TensorDescriptor y, ConvDescriptor conv,
    TensorDescriptor x, int most, int* count, cudnnConvolutionBwdDataAlgoPerf_t* offers) {
  return Convolution(kBackwardData, x, w, conv, y).Offers(most, count, offers);
}

cudnnStatus_t cudnnGetConvolutionBackwardFilterAlgorithm_v7(
    cudnnHandle_t /*handle*/, TensorDescriptor x, TensorDescriptor y, ConvDescriptor conv,
    FilterDescriptor w, int most, int* count, cudnnConvolutionBwdFilterAlgoPerf_t* offers) {
  return Convolution(kBackwardFilter, x, w, conv, y).Offers(most, count, offers);
}

cudnnStatus_t cudnnGetConvolutionForwardWorkspaceSize(cudnnHandle_t /*handle*/, TensorDescriptor x,
                                                      FilterDescriptor w, ConvDescriptor conv,
                                                      TensorDescriptor y,
                                                      cudnnConvolutionFwdAlgo_t algorithm,
                                                      size_t* bytes) {
  *bytes = Convolution(kForward, x, w, conv, y).WorkspaceBytes(algorithm);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetConvolutionBackwardDataWorkspaceSize(cudnnHandle_t /*handle*/,
                                                           FilterDescriptor w, TensorDescriptor y,
                                                           ConvDescriptor conv, TensorDescriptor x,
                                                           cudnnConvolutionBwdDataAlgo_t algorithm,
                                                           size_t* bytes) {
  *bytes = Convolution(kBackwardData, x, w, conv, y).WorkspaceBytes(algorithm);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetConvolutionBackwardFilterWorkspaceSize(
    cudnnHandle_t /*handle*/, TensorDescriptor x, TensorDescriptor y, ConvDescriptor conv,
    FilterDescriptor w, cudnnConvolutionBwdFilterAlgo_t algorithm, size_t* bytes) {
  *bytes = Convolution(kBackwardFilter, x, w, conv, y).WorkspaceBytes(algorithm);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnConvolutionForward(cudnnHandle_t handle, const void* alpha,
                                      TensorDescriptor of_x, const void* x, FilterDescriptor of_w,
                                      const void* w, ConvDescriptor conv,
                                      cudnnConvolutionFwdAlgo_t algorithm, void* workspace,
                                      size_t bytes, const void* beta, TensorDescriptor of_y,
                                      void* y) {
  return Convolution(kForward, of_x, of_w, conv, of_y)
      .Run(handle, alpha, beta, algorithm, {x, w, y}, workspace, bytes);
}

cudnnStatus_t cudnnConvolutionBackwardData(cudnnHandle_t handle, const void* alpha,
                                           FilterDescriptor of_w, const void* w,
                                           TensorDescriptor of_dy, const void* dy,
                                           ConvDescriptor conv,
                                           cudnnConvolutionBwdDataAlgo_t algorithm, void* workspace,
                                           size_t bytes, const void* beta, TensorDescriptor of_dx,
                                           void* dx) {
  return Convolution(kBackwardData, of_dx, of_w, conv, of_dy)
      .Run(handle, alpha, beta, algorithm, {dx, w, dy}, workspace, bytes);
}

cudnnStatus_t cudnnConvolutionBackwardFilter(cudnnHandle_t handle, const void* alpha,
                                             TensorDescriptor of_x, const void* x,
                                             TensorDescriptor of_dy, const void* dy,
                                             ConvDescriptor conv,
                                             cudnnConvolutionBwdFilterAlgo_t algorithm,
                                             void* workspace, size_t bytes, const void* beta,
                                             FilterDescriptor of_dw, void* dw) {
  return Convolution(kBackwardFilter, of_x, of_dw, conv, of_dy)
      .Run(handle, alpha, beta, algorithm, {x, dw, dy}, workspace, bytes);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
