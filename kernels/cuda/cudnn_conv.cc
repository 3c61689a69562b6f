#include "kernels/cuda/cudnn_conv.h"

#include <algorithm>
#include <array>

#include "kernels/cuda/descriptors.h"

namespace lockstep::cuda {
namespace {

struct Algorithm {
  bool operator==(const Algorithm&) const = default;

  int number = 0;  // In the enum of its pass.
  cudnnMathType_t math = CUDNN_FMA_MATH;
};

cudnnDataType_t TypeOf(bool is_bfloat16) {
  return is_bfloat16 ? CUDNN_DATA_BFLOAT16 : CUDNN_DATA_FLOAT;
}

// In bfloat16 cuDNN wants the filter in that type too, and gives its gradient so.
class CudnnConv : public CudnnWay {
 public:
  CudnnConv(const OwnKernels& own, const ConvSpec& spec, ConvPass pass, Algorithm algorithm,
            bool is_bfloat16)
      : CudnnWay(own,
                 absl::StrCat("algorithm ", algorithm.number,
                              algorithm.math == CUDNN_TENSOR_OP_MATH ? " on tensor cores" : "")),
        d_(spec, algorithm.math, errors_, TypeOf(is_bfloat16)),
        forward_(static_cast<cudnnConvolutionFwdAlgo_t>(algorithm.number)),
        backward_data_(static_cast<cudnnConvolutionBwdDataAlgo_t>(algorithm.number)),
        backward_weights_(static_cast<cudnnConvolutionBwdFilterAlgo_t>(algorithm.number)),
        taps_(Volume(spec.window.kernel)),
        group_channels_(spec.in_channels / spec.groups),
        is_bfloat16_(is_bfloat16),
        is_reordered_(is_bfloat16 || (taps_ > 1 && group_channels_ > 1)),
        filter_values_(is_reordered_ ? ValuesFor(spec.weight_values() * sizeof(float)) : 0) {
    if (IsReady()) Check(AskForWorkspace(pass));
  }

  size_t workspace_bytes() const { return workspace_bytes_; }

  void Conv(const ConvSpec& spec, DevicePtr x, DevicePtr weights, DevicePtr bias,
            DevicePtr y) override {
    const auto [filter, workspace] = Lay(weights);
    if (is_reordered_) Transpose(spec.out_channels, group_channels_, taps_, 1, weights, filter);
    if (!IsReady()) return;
    Check(cudnnConvolutionForward(cudnn(), &kOne, d_.x.get(), x.address(), d_.filter.get(),
                                  filter.address(), d_.conv.get(), forward_, workspace.as(),
                                  workspace_bytes_, &kZero, d_.y.get(), y.address()));
    AddBias(spec, bias, y);
  }

  void ConvBackwardData(const ConvSpec& spec, DevicePtr dy, DevicePtr weights,
                        DevicePtr dx) override {
    const auto [filter, workspace] = Lay(weights);
    if (is_reordered_) Transpose(spec.out_channels, group_channels_, taps_, 1, weights, filter);
    if (!IsReady()) return;
    Check(cudnnConvolutionBackwardData(
        cudnn(), &kOne, d_.filter.get(), filter.address(), d_.y.get(), dy.address(), d_.conv.get(),
        backward_data_, workspace.as(), workspace_bytes_, &kZero, d_.x.get(), dx.address()));
  }

  void ConvBackwardWeights(const ConvSpec& spec, DevicePtr x, DevicePtr dy, DevicePtr dweights,
                           DevicePtr dbias) override {
    const auto [filter, workspace] = Lay(dweights);
    if (!IsReady()) return;
    Check(cudnnConvolutionBackwardFilter(cudnn(), &kOne, d_.x.get(), x.address(), d_.y.get(),
                                         dy.address(), d_.conv.get(), backward_weights_,
                                         workspace.as(), workspace_bytes_, &kZero, d_.filter.get(),
                                         filter.address()));
    if (is_reordered_) Transpose(spec.out_channels, taps_, group_channels_, 1, filter, dweights);
    SumBias(spec, dy, dbias);
  }

 private:
  cudnnStatus_t AskForWorkspace(ConvPass pass) {
    if (pass == ConvPass::kForward)
      return cudnnGetConvolutionForwardWorkspaceSize(cudnn(), d_.x.get(), d_.filter.get(),
                                                     d_.conv.get(), d_.y.get(), forward_,
                                                     &workspace_bytes_);
    if (pass == ConvPass::kBackwardData)
      return cudnnGetConvolutionBackwardDataWorkspaceSize(cudnn(), d_.filter.get(), d_.y.get(),
                                                          d_.conv.get(), d_.x.get(), backward_data_,
                                                          &workspace_bytes_);
    return cudnnGetConvolutionBackwardFilterWorkspaceSize(cudnn(), d_.x.get(), d_.y.get(),
                                                          d_.conv.get(), d_.filter.get(),
                                                          backward_weights_, &workspace_bytes_);
  }

  // Where cuDNN finds the filter that stands for `weights`, and its workspace.
  std::pair<DevicePtr, DevicePtr> Lay(DevicePtr weights) {
    const DevicePtr start = memory_.Workspace(filter_values_ + ValuesFor(workspace_bytes_));
    return {is_reordered_ ? start.Holding(is_bfloat16_) : weights, start + filter_values_};
  }

  const ConvDescriptors d_;
  // Of these three, only that of the way's pass has a meaning.
  const cudnnConvolutionFwdAlgo_t forward_;
  const cudnnConvolutionBwdDataAlgo_t backward_data_;
  const cudnnConvolutionBwdFilterAlgo_t backward_weights_;
  const int64_t taps_;
  const int64_t group_channels_;
  const bool is_bfloat16_;
  const bool is_reordered_;  // Whether the filter has another order or type than the weights.
  const int64_t filter_values_;
  size_t workspace_bytes_ = 0;
};

// Winograd's method and the FFT spread the rounding error of a huge value beyond its windows, and
// their results cannot be checked from outside.
bool IsDirect(cudnnConvolutionFwdAlgo_t algorithm) {
  return algorithm == CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM ||
         algorithm == CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM ||
         algorithm == CUDNN_CONVOLUTION_FWD_ALGO_GEMM ||
         algorithm == CUDNN_CONVOLUTION_FWD_ALGO_DIRECT;
}
bool IsDirect(cudnnConvolutionBwdDataAlgo_t algorithm) {
  return algorithm == CUDNN_CONVOLUTION_BWD_DATA_ALGO_0 ||
         algorithm == CUDNN_CONVOLUTION_BWD_DATA_ALGO_1;
}
bool IsDirect(cudnnConvolutionBwdFilterAlgo_t algorithm) {
  return algorithm == CUDNN_CONVOLUTION_BWD_FILTER_ALGO_0 ||
         algorithm == CUDNN_CONVOLUTION_BWD_FILTER_ALGO_1 ||
         algorithm == CUDNN_CONVOLUTION_BWD_FILTER_ALGO_3;
}

template <typename Offer, typename Heuristic, typename... Descriptors>
std::vector<Algorithm> Ask(Context& context, Errors& errors, Heuristic heuristic,
                           const Descriptors&... descriptors) {
  std::array<Offer, 32> offers{};
  int count = 0;
  if (!errors.ok() || !context.Select() ||
      !errors.Check(heuristic(context.cudnn.get(), descriptors.get()...,
                              static_cast<int>(offers.size()), &count, offers.data())))
    return {};
  std::vector<Algorithm> algorithms;
  for (const Offer& offer : std::span(offers).first(count)) {
    // Only FMA_MATH rules out TF32. ALLOW_CONVERSION would let cuDNN compute in float16.
    const bool converts = offer.mathType == CUDNN_TENSOR_OP_MATH_ALLOW_CONVERSION;
    const Algorithm algorithm = {offer.algo, !context.allows_tf32() ? CUDNN_FMA_MATH
                                             : converts             ? CUDNN_TENSOR_OP_MATH
                                                                    : offer.mathType};
    if (offer.status == CUDNN_STATUS_SUCCESS && IsDirect(offer.algo) &&
        (context.options.fast_math || offer.determinism == CUDNN_DETERMINISTIC) &&
        std::ranges::count(algorithms, algorithm) == 0)
      algorithms.push_back(algorithm);
  }
  return algorithms;
}

// It depends on the shape alone, and so the choice of an algorithm does.
size_t WorkspaceLimit(const ConvSpec& spec) {
  const int64_t values = spec.input_values() + spec.output_values() + spec.weight_values();
  return std::max<size_t>(size_t{1} << 30, 2 * values * sizeof(float));
}

}  // namespace

absl::StatusOr<CudnnWays> ConvWays(const OwnKernels& own, const ConvSpec& spec, ConvPass pass,
                                   bool is_bfloat16) {
  Context& context = own.context();
  if (context.allows_tf32() && !spec.window.is_flat() && HasWrongTf32In3d(cudnnGetVersion()))
    return absl::UnimplementedError(
        "cuDNN 9.10.2 to 9.15 are known to get 3-D convolutions wrong on tensor cores");
  Errors errors;
  const ConvDescriptors d(spec,
                          is_bfloat16 ? CUDNN_TENSOR_OP_MATH : MathType(context.allows_tf32()),
                          errors, TypeOf(is_bfloat16));
  const std::vector<Algorithm> algorithms =
      pass == ConvPass::kForward
          ? Ask<cudnnConvolutionFwdAlgoPerf_t>(
                context, errors, cudnnGetConvolutionForwardAlgorithm_v7, d.x, d.filter, d.conv, d.y)
      : pass == ConvPass::kBackwardData
          ? Ask<cudnnConvolutionBwdDataAlgoPerf_t>(context, errors,
                                                   cudnnGetConvolutionBackwardDataAlgorithm_v7,
                                                   d.filter, d.y, d.conv, d.x)
          : Ask<cudnnConvolutionBwdFilterAlgoPerf_t>(context, errors,
                                                     cudnnGetConvolutionBackwardFilterAlgorithm_v7,
                                                     d.x, d.y, d.conv, d.filter);
  RETURN_IF_ERROR(errors.status());
  CudnnWays ways;
  for (const Algorithm algorithm : algorithms) {
    auto way = std::make_unique<CudnnConv>(own, spec, pass, algorithm, is_bfloat16);
    if (way->workspace_bytes() <= WorkspaceLimit(spec)) ways.push_back(std::move(way));
  }
  if (!ways.empty()) return ways;
  return absl::UnimplementedError(
      absl::StrCat("cuDNN has no ", context.options.fast_math ? "" : "deterministic ", "algorithm",
                   algorithms.empty() ? "" : " within the limit on its workspace"));
}

}  // namespace lockstep::cuda
