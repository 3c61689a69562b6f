#include "kernels/cuda/backend.h"

#include "kernels/cuda/cuda_device.h"
#include "kernels/gpu_backend.h"

namespace lockstep::cuda {
namespace {

class CudaBackend : public GpuBackend {
 public:
  absl::StatusOr<std::vector<Gpu>> FindGpus() override {
    int count = 0;
    const cudaError_t code = cudaGetDeviceCount(&count);
    RETURN_IF_ERROR(ExplainDeviceCount(code, count));
    std::vector<Gpu> gpus;
    Errors errors;
    for (int gpu = 0; gpu < count; ++gpu) {
      cudaDeviceProp properties{};
      if (!errors.Check(cudaGetDeviceProperties(&properties, gpu))) return errors.status();
      if (10 * properties.major + properties.minor < 75) {
        return Failure("GPU ", gpu, ", ", properties.name,
                       ", is older than compute capability 7.5; hide it with CUDA_VISIBLE_DEVICES");
      }
      gpus.push_back({properties.name, std::string(BytesOf(properties.uuid))});
    }
    // libcudnn loads its parts as they are needed, so that it is there proves little.
    for (const auto check : {cudnnGraphVersionCheck, cudnnOpsVersionCheck, cudnnCnnVersionCheck,
                             cudnnAdvVersionCheck}) {
      if (!errors.Check(check()))
        return Failure("cuDNN 9 is not complete: ", errors.status().message());
    }
    return gpus;
  }

  absl::StatusOr<std::unique_ptr<Device>> Open(int gpu, bool fast_math) override {
    return CudaDevice::Open(gpu, fast_math);
  }
};

}  // namespace

absl::Status ExplainDeviceCount(cudaError_t code, int count) {
  if (code == cudaErrorInsufficientDriver)
    return Failure("there is no NVIDIA driver, or it is too old for CUDA ", CUDART_VERSION / 1000);
  if (code == cudaErrorStubLibrary)
    return Failure("there is no NVIDIA driver, only the toolkit's stub of one");
  if (code == cudaErrorNoDevice || (code == cudaSuccess && count == 0))
    return Failure("there is no GPU, or CUDA_VISIBLE_DEVICES hides all");
  return code == cudaSuccess
             ? absl::OkStatus()
             : Failure("the NVIDIA driver does not start: ", cudaGetErrorString(code));
}

}  // namespace lockstep::cuda

lockstep::GpuBackend* LockstepGpuBackend() {
  static lockstep::cuda::CudaBackend backend;
  return &backend;
}
