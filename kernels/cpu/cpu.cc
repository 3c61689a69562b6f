#include "kernels/cpu/cpu.h"

#include <omp.h>

#include "base/host.h"
#include "kernels/cpu/cpu_kernels.h"

namespace lockstep {
namespace {

class CpuDevice : public HostDevice {
 public:
  Kernels& kernels() override { return kernels_; }
  absl::Status Synchronize(Event /*event*/) override { return kernels_.status(); }

 private:
  CpuKernels kernels_;
};

}  // namespace

std::unique_ptr<Device> MakeCpuDevice(int threads) {
  omp_set_dynamic(0);
  omp_set_num_threads(threads);
  FlushDenormalsOnThisThread();  // The other threads start later, and inherit it.
  return std::make_unique<CpuDevice>();
}

std::string CpuDescription() { return "cpu (oneDNN, " + InstructionSet() + ")"; }

Bfloat16Support CpuBfloat16() {
  const auto has = [own = static_cast<unsigned>(dnnl::get_effective_cpu_isa())](dnnl::cpu_isa isa) {
    return (own & static_cast<unsigned>(isa)) == static_cast<unsigned>(isa);
  };
  return has(dnnl::cpu_isa::avx512_core_amx)    ? Bfloat16Support::kAmx
         : has(dnnl::cpu_isa::avx512_core_bf16) ? Bfloat16Support::kAvx512
         : has(dnnl::cpu_isa::avx512_core)      ? Bfloat16Support::kEmulated
                                                : Bfloat16Support::kNone;
}

}  // namespace lockstep
