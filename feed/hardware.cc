#include "feed/hardware.h"

#include <dlfcn.h>

#include "absl/strings/match.h"
#include "base/file.h"
#include "base/host.h"
#include "base/text.h"
#include "job/environment.h"
#include "kernels/cpu/cpu.h"

namespace lockstep {
namespace {

// The libraries stay loaded until the process ends.
absl::StatusOr<GpuBackend*> LoadBackend() {
  std::string path = Variable("LOCKSTEP_GPU_LIBRARY");
  if (path.empty()) {
    // This is quick, whereas cuDNN and cuBLAS take a gigabyte of address space to load.
    if (dlopen("libcuda.so.1", RTLD_LAZY) == nullptr)
      return Failure("there is no NVIDIA driver (libcuda.so.1)");
    path = InstalledTree() / "lib/liblockstep_cuda.so";
    if (!Exists(path))
      return Failure("this Lockstep was built where there was no CUDA toolkit with cuDNN");
  }
  void* library = dlopen(path.c_str(), RTLD_NOW);
  void* entry = library == nullptr ? nullptr : dlsym(library, "LockstepGpuBackend");
  if (entry != nullptr) return reinterpret_cast<decltype(&LockstepGpuBackend)>(entry)();
  const std::string cause = dlerror();
  if (absl::StrContains(cause, "libcudnn"))
    return Failure("there is no cuDNN 9 (", cause, "); put its folder in LD_LIBRARY_PATH");
  if (absl::StrContains(cause, "libcublas"))
    return Failure("there is no cuBLAS (", cause, "); put its folder in LD_LIBRARY_PATH");
  return Failure(cause);
}

}  // namespace

absl::StatusOr<Hardware> Hardware::Find(const proto::Job& job) {
  Hardware hardware;
  if (job.device() == "cpu") return hardware;
  const absl::Status status = [&]() -> absl::Status {
    ASSIGN_OR_RETURN(hardware.backend_, LoadBackend());
    ASSIGN_OR_RETURN(hardware.gpus_, hardware.backend_->FindGpus());
    return absl::OkStatus();
  }();
  if (job.device() == "auto" && job.gpus().empty()) {
    hardware.reason_ =
        status.ok() ? "Chose CUDA, since the host has " + Count(std::ssize(hardware.gpus_), "GPU")
                    : absl::StrCat("Chose the CPU, since ", status.message());
    return hardware;
  }
  if (!status.ok())
    return BadInput(job.gpus().empty() ? "--device=cuda" : "--gpus",
                    " cannot work: ", status.message());
  for (const int gpu : job.gpus()) {
    if (gpu >= std::ssize(hardware.gpus_))
      return BadInput("--gpus names GPU ", gpu, ", but the host has ",
                      Count(std::ssize(hardware.gpus_), "GPU"), ", numbered from 0");
  }
  return hardware;
}

std::string Hardware::Description() const {
  return gpus_.empty() ? CpuDescription() : "cuda (" + gpus_[0].name + ")";
}

absl::StatusOr<std::vector<std::unique_ptr<Device>>> Hardware::Open(
    const proto::Job& job, std::span<const int> gpus) const {
  std::vector<std::unique_ptr<Device>> devices;
  if (gpus_.empty()) {
    devices.push_back(MakeCpuDevice(job.threads() > 0 ? job.threads() : UsableCores()));
    return devices;
  }
  for (const int gpu : gpus) {
    ASSIGN_OR_RETURN(devices.emplace_back(),
                     InContext(absl::StrCat("GPU ", gpu), backend_->Open(gpu, job.fast_math())));
  }
  if (devices.empty()) return Failure("no GPU was assigned");
  return devices;
}

absl::StatusOr<std::unique_ptr<Device>> Hardware::OpenOne(const proto::Job& job) const {
  if (job.gpus_size() > 1) return BadInput("this command uses one GPU; give --gpus one number");
  ASSIGN_OR_RETURN(auto devices, Open(job, {{job.gpus().empty() ? 0 : job.gpus(0)}}));
  return std::move(devices[0]);
}

}  // namespace lockstep
