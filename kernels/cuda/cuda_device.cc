#include "kernels/cuda/cuda_device.h"

#include <algorithm>
#include <thread>

#include "base/clock.h"
#include "base/text.h"

namespace lockstep::cuda {
namespace {

constexpr int kStagingBuffers = 32;
constexpr int64_t kStagingValues = 1 << 18;
constexpr absl::Duration kLongestWait = absl::Hours(1);

cudaError_t CreateStream(cudaStream_t* stream) {
  return cudaStreamCreateWithFlags(stream, cudaStreamNonBlocking);
}
cudaError_t CreateEvent(cudaEvent_t* event) {
  return cudaEventCreateWithFlags(event, cudaEventDisableTiming);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Device>> CudaDevice::Open(int gpu, bool fast_math) {
  std::unique_ptr<CudaDevice> device(new CudaDevice());
  device->context_.gpu = gpu;
  device->context_.fast_math = fast_math;
  RETURN_IF_ERROR(device->Start());
  return device;
}

absl::Status CudaDevice::Start() {
  context_.Select();
  for (Timeline& timeline : timelines_) {
    timeline.stream = Create(errors_, CreateStream, cudaStreamDestroy);
    while (timeline.events.size() < Timeline::kEvents)
      timeline.events.push_back(Create(errors_, CreateEvent, cudaEventDestroy));
  }
  cudnn_ = Create(errors_, cudnnCreate, cudnnDestroy);
  cublas_ = Create(errors_, cublasCreate, cublasDestroy);
  RETURN_IF_ERROR(errors_.status());
  context_.stream = TimelineOf(Stream::kCompute).stream.get();
  context_.cudnn = cudnn_.get();
  context_.cublas = cublas_.get();
  errors_.Check(cudnnSetStream(context_.cudnn, context_.stream));
  errors_.Check(cublasSetStream(context_.cublas, context_.stream));
  errors_.Check(cublasSetMathMode(
      context_.cublas, context_.fast_math ? CUBLAS_TF32_TENSOR_OP_MATH : CUBLAS_DEFAULT_MATH));
  ASSIGN_OR_RETURN(workspace_, Allocate(Context::kWorkspaceValues + CudaKernels::kScratchValues));
  context_.workspace = workspace_.ptr;
  kernels_.emplace(context_, workspace_.ptr + Context::kWorkspaceValues);
  for (int i = 0; i < kStagingBuffers; ++i) {
    ASSIGN_OR_RETURN(staging_.emplace_back().buffer, AllocateHost(kStagingValues));
  }
  return errors_.status();
}

CudaDevice::~CudaDevice() {
  if (context_.Select()) errors_.Check(cudaDeviceSynchronize());
  for (float* host : registered_) errors_.Check(cudaHostUnregister(host));
}

absl::StatusOr<DeviceBuffer> CudaDevice::Allocate(int64_t values) {
  if (!context_.Select()) return errors_.status();
  const int64_t bytes = std::max<int64_t>(values, 1) * int64_t{sizeof(float)};
  void* memory = nullptr;
  const cudaError_t code = cudaMalloc(&memory, bytes);
  if (code == cudaErrorMemoryAllocation)
    errors_.Fail(OutOfMemory(absl::StrCat("GPU ", context_.gpu), bytes));
  if (!errors_.Check(code)) return errors_.status();
  DeviceBuffer buffer = {DevicePtr(memory),
                         {memory, [this](void* made) { errors_.Check(cudaFree(made)); }}};
  errors_.Check(cudaMemsetAsync(memory, 0, bytes, context_.stream));
  RETURN_IF_ERROR(
      Synchronize(Record(Stream::kCompute)));  // Any stream, and any peer, may use it next.
  return buffer;
}

absl::StatusOr<HostBuffer> CudaDevice::AllocateHost(int64_t values) {
  if (!context_.Select()) return errors_.status();
  const int64_t bytes = std::max<int64_t>(values, 1) * int64_t{sizeof(float)};
  void* memory = nullptr;
  const cudaError_t code = cudaHostAlloc(&memory, bytes, cudaHostAllocPortable);
  if (code == cudaErrorMemoryAllocation) errors_.Fail(OutOfMemory("the host", bytes));
  if (!errors_.Check(code)) return errors_.status();
  const std::span<float> span(static_cast<float*>(memory), values);
  std::ranges::fill(span, 0.0F);
  pinned_[span.data()] = span.size();
  return HostBuffer{span, {span.data(), [this](float* made) {
                             pinned_.erase(made);
                             errors_.Check(cudaFreeHost(made));
                           }}};
}

bool CudaDevice::IsPinned(const float* host) const {
  const auto after = pinned_.upper_bound(host);
  return after != pinned_.begin() &&
         std::less<>()(host, std::prev(after)->first + std::prev(after)->second);
}

void CudaDevice::Copy(void* to, const void* from, size_t values, cudaMemcpyKind direction) {
  if (values > 0 && context_.Select())
    errors_.Check(cudaMemcpyAsync(to, from, values * sizeof(float), direction,
                                  TimelineOf(Stream::kCopy).stream.get()));
}

void CudaDevice::Upload(std::span<const float> from, DevicePtr to) {
  if (IsPinned(from.data())) {
    Copy(to.as(), from.data(), from.size(), cudaMemcpyHostToDevice);
    return;
  }
  for (int64_t first = 0; first < std::ssize(from); first += kStagingValues) {
    Staging& staging = staging_[next_staging_++ % staging_.size()];
    const std::span<const float> part =
        from.subspan(first, std::min(kStagingValues, std::ssize(from) - first));
    if (!Synchronize(staging.drained).ok()) return;
    std::ranges::copy(part, staging.buffer.values.begin());
    Copy((to + first).as(), staging.buffer.values.data(), part.size(), cudaMemcpyHostToDevice);
    staging.drained = Record(Stream::kCopy);
  }
}

void CudaDevice::Download(DevicePtr from, std::span<float> to) {
  Copy(to.data(), from.as(), to.size(), cudaMemcpyDeviceToHost);
}

// Where pinning is refused, downloads still work, but hold up the host.
void CudaDevice::Pin(std::span<float> host) {
  if (!context_.Select()) return;
  if (cudaHostRegister(host.data(), host.size_bytes(), cudaHostRegisterPortable) == cudaSuccess) {
    registered_.push_back(host.data());
  } else {
    cudaGetLastError();  // Clears it, or the next launch would be blamed.
  }
}

void CudaDevice::SendTo(Device& peer, int64_t count, DevicePtr from, DevicePtr to) {
  Context& theirs = static_cast<CudaDevice&>(peer).context_;
  if (context_.Select())
    errors_.Check(cudaMemcpyPeerAsync(to.as(), theirs.gpu, from.as(), context_.gpu,
                                      count * sizeof(float), context_.stream));
  const Event sent = Record(Stream::kCompute);
  if (errors_.ok() && theirs.Select())
    theirs.errors.Check(cudaStreamWaitEvent(theirs.stream, Handle(sent)));
}

Event CudaDevice::Record(Stream stream) {
  const Event event = {stream, ++TimelineOf(stream).recorded};
  if (context_.Select())
    errors_.Check(cudaEventRecord(Handle(event), TimelineOf(stream).stream.get()));
  return event;
}

void CudaDevice::Await(Stream stream, Event event) {
  if (event.number > 0 && context_.Select())
    errors_.Check(cudaStreamWaitEvent(TimelineOf(stream).stream.get(), Handle(event)));
}

// After a failure nothing more will run, so nothing is waited for.
bool CudaDevice::HasPassed(Event event) {
  if (event.number == 0 || !errors_.ok()) return true;
  const cudaError_t code = cudaEventQuery(Handle(event));
  if (code == cudaErrorNotReady) {
    cudaGetLastError();  // Clears it, or the next launch would be blamed.
    return false;
  }
  errors_.Check(code);
  return true;
}

// It polls, since cudaEventSynchronize has no deadline.
absl::Status CudaDevice::Synchronize(Event event) {
  for (const absl::Time deadline = MonotonicNow() + kLongestWait; !HasPassed(event);
       std::this_thread::yield()) {
    if (MonotonicNow() > deadline)
      errors_.Fail(Failure("waited ", DurationText(kLongestWait), " for GPU ", context_.gpu));
  }
  return errors_.status();
}

}  // namespace lockstep::cuda
