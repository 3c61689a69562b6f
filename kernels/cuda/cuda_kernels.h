#pragma once

#include <map>
#include <optional>
#include <string>

#include "base/bytes.h"
#include "kernels/cuda/descriptors.h"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/own_kernels.h"

namespace lockstep::cuda {

// What the kernels of one GPU run on. The device owns it.
struct Context {
  // For cuDNN's algorithms, and for one filter. It is fixed, so that the choice of algorithms, and
  // with it the bits, does not depend on what else uses the GPU.
  static constexpr int64_t kWorkspaceValues = 128 << 20;

  // One thread drives several GPUs, so every call first says which it is for.
  bool Select() { return errors.ok() && errors.Check(cudaSetDevice(gpu)); }

  int gpu = 0;
  bool fast_math = false;
  Errors errors;
  cudaStream_t stream = nullptr;
  cudnnHandle_t cudnn = nullptr;
  cublasHandle_t cublas = nullptr;
  DevicePtr workspace;
};

struct GpuLauncher {
  template <typename Kernel>
  void Launch(int64_t count, const Kernel& kernel) const {
    if (context->Select()) context->errors.Check(LaunchOn(context->stream, count, kernel));
  }

  Context* context;
};

// Adds the kernels that cuDNN and cuBLAS carry out. Descriptors and algorithms are chosen once.
class CudaKernels : public OwnKernels<GpuLauncher, Kernels> {
 public:
  CudaKernels(Context& context, DevicePtr scratch)
      : OwnKernels({&context}, scratch), context_(context), errors_(context.errors) {}

  // conv.cc
  void Conv(const ConvSpec& spec, DevicePtr x, DevicePtr weights, DevicePtr bias,
            DevicePtr y) override;
  void ConvBackwardData(const ConvSpec& spec, DevicePtr dy, DevicePtr weights,
                        DevicePtr dx) override;
  void ConvBackwardWeights(const ConvSpec& spec, DevicePtr x, DevicePtr dy, DevicePtr dweights,
                           DevicePtr dbias) override;

  // pool.cc
  void Pool(const PoolSpec& spec, const PoolArrays& arrays) override;
  void PoolBackward(const PoolSpec& spec, const PoolArrays& forward, DevicePtr dy,
                    DevicePtr dx) override;

  // batch_norm.cc
  void BatchNorm(const Normalization& norm, bool training, DevicePtr y) override;
  void BatchNormBackward(const Normalization& norm,
                         const NormalizationGradients& gradients) override;

  // rnn.cc
  int64_t SequenceStateValues(const SequenceSpec& spec) override;
  void Sequence(const SequenceSpec& spec, const SequenceArrays& arrays) override;
  void SequenceBackward(const SequenceSpec& spec, const SequenceArrays& arrays,
                        const SequenceArrays& gradients) override;

 private:
  static constexpr float kOne = 1;
  static constexpr float kZero = 0;

  struct ConvPlan {
    ConvDescriptors descriptors;
    DevicePtr filter;  // At the workspace's start.
    DevicePtr workspace;
    size_t workspace_bytes = 0;
    std::optional<cudnnConvolutionFwdAlgo_t> forward;
    std::optional<cudnnConvolutionBwdDataAlgo_t> backward_data;
    std::optional<cudnnConvolutionBwdFilterAlgo_t> backward_weights;
  };

  struct RnnPlan {
    RnnDescriptors descriptors;
    size_t weight_bytes = 0;
    size_t work_bytes = 0;
    size_t reserve_bytes = 0;
  };
  struct RnnMemory;

  // These return null after a failure.
  ConvPlan* PlanFor(const ConvSpec& spec);
  const PoolDescriptors* PlanFor(const PoolSpec& spec);
  const BatchNormDescriptors* PlanFor(const Normalization& norm);
  const RnnPlan* PlanFor(const SequenceSpec& spec);

  // c[m, n] = a * b, in row-major order.
  void Multiply(bool transpose_a, bool transpose_b, int64_t m, int64_t n, int64_t k, DevicePtr a,
                DevicePtr b, DevicePtr c);
  void MapRnnWeights(const SequenceSpec& spec, const RnnPlan& plan, const SequenceArrays& tensors,
                     DevicePtr space, bool into_space);
  void SwapTimeAndBatch(const SequenceSpec& spec, int64_t width, DevicePtr batch_first,
                        DevicePtr time_first, bool to_time_first);

  Context& context_;
  Errors& errors_;
  std::map<std::string, ConvPlan, std::less<>> convs_;  // By the bytes of the spec.
  std::map<std::string, PoolDescriptors, std::less<>> pools_;
  std::map<Dims, BatchNormDescriptors> batch_norms_;
  std::map<std::array<int64_t, 5>, RnnPlan> rnns_;
};

}  // namespace lockstep::cuda
