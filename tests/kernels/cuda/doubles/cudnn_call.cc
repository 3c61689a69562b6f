#include "tests/kernels/cuda/doubles/cudnn_call.h"

#include <algorithm>
#include <cmath>

namespace lockstep::doubles {

constexpr size_t kAlignment = 16;

void RequireSuccess(cudnnStatus_t code, Where where) {
  Require(code == CUDNN_STATUS_SUCCESS, "a descriptor has been set", where);
}

Dims LastAxes(const int* sizes, int axes, int64_t filler) {
  Dims dims = {filler, filler, filler};
  std::copy_n(sizes, axes, dims.end() - axes);
  return dims;
}

Tensor::Tensor(cudnnTensorDescriptor_t descriptor, cudnnDataType_t wanted) {
  std::array<int, CUDNN_DIM_MAX> sizes{};
  std::array<int, CUDNN_DIM_MAX> strides{};
  cudnnDataType_t type{};
  int rank = 0;
  RequireSuccess(cudnnGetTensorNdDescriptor(descriptor, CUDNN_DIM_MAX, &type, &rank, sizes.data(),
                                            strides.data()));
  Require(type == wanted && (rank == 4 || rank == 5),
          "a tensor has 4 or 5 axes, and the type of the call");
  batch = sizes[0];
  channels = sizes[1];
  axes = rank - 2;
  positions = LastAxes(&sizes[2], axes, 1);
  int64_t stride = 1;
  for (const int axis : {1, 4, 3, 2, 0}) {
    if (axis >= rank) continue;
    Require(sizes[axis] == 1 || strides[axis] == stride, "a tensor is packed, with channels last");
    stride *= sizes[axis];
  }
}

CudnnCall::CudnnCall(cudnnHandle_t handle, std::string_view name, int variant)
    : handle_(handle), fault_(FaultOf(name, variant)) {
  Require(handle->gpu == Machine::CurrentGpu(), "a handle is used on the device it was made on");
}

void CudnnCall::RequireOverwriting(const void* alpha, const void* beta) {
  Require(*static_cast<const float*>(alpha) == 1 && *static_cast<const float*>(beta) == 0,
          "alpha is 1 and beta is 0");
}

DevicePtr CudnnCall::Array(const void* start, int64_t values, bool optional, Where where) {
  if (optional && start == nullptr) return {};
  return DevicePtr(arrays_
                       .emplace_back(machine_->Array(start, values * sizeof(float), kAlignment,
                                                     handle_->gpu, where))
                       .data());
}

void CudnnCall::RequireApart(std::span<float> array, Where where) {
  const auto overlaps = [&](std::span<float> other) {
    return other.data() < array.data() + array.size() && array.data() < other.data() + other.size();
  };
  Require(array.empty() || std::ranges::count_if(arrays_, overlaps) == 1,
          "what a call writes overlaps none of its other arrays", where);
}

DevicePtr CudnnCall::Output(void* start, int64_t values, bool optional, Where where) {
  const DevicePtr output = Array(start, values, optional, where);
  if (!output) return output;
  RequireApart(arrays_.back(), where);
  if (first_output_.empty()) first_output_ = arrays_.back();
  return output;
}

std::span<float> CudnnCall::Space(void* start, size_t bytes, size_t needed, Where where) {
  Require(bytes >= needed, "a space has the size that cuDNN asked for", where);
  RequireApart(arrays_.emplace_back(machine_->Array(start, bytes, kAlignment, handle_->gpu, where)),
               where);
  return arrays_.back();
}

void CudnnCall::Workspace(void* start, size_t bytes, size_t needed, Where where) {
  workspace_ = Space(start, bytes, needed, where);
}

cudnnStatus_t CudnnCall::Run(std::function<void()> compute) {
  if (fault_ == Fault::kRefuse) return CUDNN_STATUS_NOT_SUPPORTED;
  if (fault_ == Fault::kNoMemory) return CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED;
  if (fault_ == Fault::kCrash)
    machine_->Enqueue(handle_->stream, [stream = handle_->stream] { stream->has_crashed = true; });
  machine_->Enqueue(handle_->stream, [compute = std::move(compute), fault = fault_,
                                      output = first_output_, workspace = workspace_] {
    std::ranges::fill(workspace, NAN);
    compute();
    Disturb(fault, output);
  });
  return CUDNN_STATUS_SUCCESS;
}

}  // namespace lockstep::doubles

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  *handle = new cudnnContext{lockstep::doubles::Machine::CurrentGpu()};
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnDestroy(cudnnHandle_t handle) {
  delete handle;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t streamId) {
  handle->stream = streamId;
  return CUDNN_STATUS_SUCCESS;
}
