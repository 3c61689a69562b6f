#include "engine/hardware.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>

#include "base/host.h"
#include "base/text.h"
#include "engine/gpu_library.h"
#include "job/environment.h"
#include "kernels/cpu/cpu.h"
#include "kernels/threaded_device.h"

namespace lockstep {
namespace {

bool UsesCudnn() { return Variable("LOCKSTEP_CUDNN") != "off"; }

int FirstGpu(const proto::Job& job) { return job.gpus().empty() ? 0 : job.gpus(0); }

bool IsBfloat16(const proto::Job& job) { return job.dtype() == "bfloat16"; }

}  // namespace

void Hardware::PrepareProcess() {
  setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8", /*replace=*/0);  // NOLINT(concurrency-mt-unsafe)
}

absl::StatusOr<Hardware> Hardware::Find(const proto::Job& job) {
  ASSIGN_OR_RETURN(Hardware hardware, Choose(job));
  if (IsBfloat16(job)) RETURN_IF_ERROR(hardware.CheckHasBfloat16(job));
  return hardware;
}

// GPUs got bfloat16 together with TF32.
absl::Status Hardware::CheckHasBfloat16(const proto::Job& job) const {
  for (int gpu = 0; gpu < std::ssize(gpus_); ++gpu) {
    if (!gpus_[gpu].has_tf32 && (job.gpus().empty() || std::ranges::count(job.gpus(), gpu) > 0))
      return BadInput("--dtype=bfloat16 needs a GPU of compute capability 8.0 or more, which GPU ",
                      gpu, " (", gpus_[gpu].name, ") is not");
  }
  if (!gpus_.empty() || CpuBfloat16() != Bfloat16Support::kNone ||
      Variable("LOCKSTEP_BFLOAT16") == "emulate")
    return absl::OkStatus();
  return BadInput(
      "--dtype=bfloat16 needs a processor with AVX-512 BF16 or AMX, and this one has neither; give "
      "--dtype=float32, or to try its accuracy slowly, set LOCKSTEP_BFLOAT16=emulate");
}

absl::StatusOr<Hardware> Hardware::Choose(const proto::Job& job) {
  Hardware hardware;
  if (job.device() == "cpu") return hardware;
  if (const std::string cudnn = Variable("LOCKSTEP_CUDNN"); !cudnn.empty() && UsesCudnn())
    return BadInput("LOCKSTEP_CUDNN must be off or empty, not ", Quoted(cudnn));
  const absl::Status status = [&]() -> absl::Status {
    ASSIGN_OR_RETURN(hardware.backend_, LoadGpuBackend());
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

std::string Hardware::Description(const proto::Job& job) const {
  constexpr std::array kWays = {"emulated in float32", "emulated", "on AVX-512",
                                "on AMX"};  // As in Bfloat16Support.
  if (gpus_.empty())
    return IsBfloat16(job) ? absl::StrCat(CpuDescription(), " with bfloat16 ",
                                          kWays[static_cast<size_t>(CpuBfloat16())])
                           : CpuDescription();
  std::string description = "cuda (" + gpus_[FirstGpu(job)].name;
  for (const GpuLibrary& library : backend_->Libraries()) description += ", " + library.name;
  return description + (UsesCudnn() ? ")" : ", LOCKSTEP_CUDNN=off)");
}

std::vector<std::string> Hardware::Notes(const proto::Job& job) const {
  std::vector<std::string> notes;
  if (!reason_.empty()) notes.push_back(reason_);
  for (const GpuLibrary& library :
       gpus_.empty() ? std::vector<GpuLibrary>() : backend_->Libraries())
    notes.push_back(absl::StrCat(library.name, " is from ", library.folder));
  const bool has_tf32 = !gpus_.empty() && gpus_[FirstGpu(job)].has_tf32;
  if (job.dtype() == "tf32" && !has_tf32) {
    notes.push_back(absl::StrCat(gpus_.empty() ? "The CPU" : "This GPU",
                                 " has no TF32, so --dtype=tf32 computes in float32"));
  } else if (job.dtype() == "float32" && !job.fast_math() && has_tf32) {
    notes.emplace_back(
        "float32 leaves this GPU's tensor cores unused; --dtype=tf32 uses them, and also gives "
        "the same bits every time");
  } else if (IsBfloat16(job) && gpus_.empty() && CpuBfloat16() <= Bfloat16Support::kEmulated) {
    notes.emplace_back(
        "warning: this processor only emulates bfloat16, which is slower than --dtype=float32");
  }
  return notes;
}

absl::StatusOr<std::vector<std::unique_ptr<Device>>> Hardware::Open(const proto::Job& job,
                                                                    std::span<const int> gpus,
                                                                    const Warn& warn) const {
  std::vector<std::unique_ptr<Device>> devices;
  if (gpus_.empty()) {
    devices.push_back(MakeCpuDevice(job.threads() > 0 ? job.threads() : UsableCores()));
    return devices;
  }
  for (const int gpu : gpus) {
    ASSIGN_OR_RETURN(devices.emplace_back(),
                     InContext(absl::StrCat("GPU ", gpu),
                               backend_->Open(gpu, {job.dtype() != "float32", job.fast_math(),
                                                    UsesCudnn(), warn})));
    if (gpus.size() > 1)
      devices.back() = std::make_unique<ThreadedDevice>(std::move(devices.back()));
  }
  if (devices.empty()) return Failure("no GPU was assigned");
  return devices;
}

void Hardware::PrintWarning(const std::string& text) {
  std::fprintf(stderr, "warning: %s\n", Printable(text).c_str());
}

absl::StatusOr<std::unique_ptr<Device>> Hardware::OpenOne(const proto::Job& job,
                                                          const Warn& warn) const {
  if (job.gpus_size() > 1) return BadInput("this command uses one GPU; give --gpus one number");
  ASSIGN_OR_RETURN(auto devices, Open(job, {{FirstGpu(job)}}, warn));
  return std::move(devices[0]);
}

}  // namespace lockstep
