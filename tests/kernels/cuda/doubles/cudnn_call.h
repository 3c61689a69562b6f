// What the doubles of cuDNN's computing calls have in common. The descriptors are real cuDNN's.

#pragma once

#include <cudnn.h>

#include <vector>

#include "kernels/device_ptr.h"
#include "kernels/specs.h"
#include "tests/kernels/cuda/doubles/machine.h"

struct cudnnContext {
  int gpu = 0;
  cudaStream_t stream = nullptr;
};

namespace lockstep::doubles {

void RequireSuccess(cudnnStatus_t code, Where where = Where::current());

// A tensor without gaps, with its channels last.
struct Tensor {
  explicit Tensor(cudnnTensorDescriptor_t descriptor, cudnnDataType_t wanted = CUDNN_DATA_FLOAT);

  int64_t values() const { return batch * channels * Volume(positions); }
  bool operator==(const Tensor&) const = default;

  int64_t batch = 0;
  int64_t channels = 0;
  Dims positions = kOnes;
  int axes = 0;
};

// The last `axes` of three sizes, after `filler`.
Dims LastAxes(const int* sizes, int axes, int64_t filler);

// One call. It checks the arguments at once, and queues the computation.
class CudnnCall {
 public:
  // `name` and `variant` are as for FaultOf.
  CudnnCall(cudnnHandle_t handle, std::string_view name, int variant = 0);

  // The doubles only overwrite their outputs.
  static void RequireOverwriting(const void* alpha, const void* beta);

  // Tensor cores need 16 bytes of alignment. With `optional`, null is allowed.
  DevicePtr Array(const void* start, int64_t values, bool optional = false,
                  Where where = Where::current());
  // It may not overlap the arrays before it, and a planted fault shows in the first.
  DevicePtr Output(void* start, int64_t values, bool optional = false,
                   Where where = Where::current());
  // A workspace or a reserve space, of which `needed` bytes were asked for.
  std::span<float> Space(void* start, size_t bytes, size_t needed, Where where = Where::current());
  // A space in which nothing survives the call.
  void Workspace(void* start, size_t bytes, size_t needed, Where where = Where::current());
  // For an algorithm that is not deterministic.
  void MakeUnsteady() { fault_ = fault_ == Fault::kNone ? Fault::kUnsteady : fault_; }

  cudnnStatus_t Run(std::function<void()> compute);

 private:
  void RequireApart(std::span<float> array, Where where);

  const Machine::Access machine_;
  cudnnHandle_t handle_;
  Fault fault_;
  std::vector<std::span<float>> arrays_;
  std::span<float> first_output_;
  std::span<float> workspace_;
};

}  // namespace lockstep::doubles
