// Four late devices in the place of the CUDA back end, for LOCKSTEP_GPU_LIBRARY.

#include "kernels/gpu_backend.h"
#include "tests/late_device/late_device.h"

namespace lockstep {
namespace {

class LateBackend : public GpuBackend {
 public:
  absl::StatusOr<std::vector<Gpu>> FindGpus() override {
    return std::vector<Gpu>{
        {"late device", "a"}, {"late device", "b"}, {"late device", "c"}, {"late device", "d"}};
  }

  absl::StatusOr<std::unique_ptr<Device>> Open(int gpu, bool /*fast_math*/) override {
    constexpr int64_t kCapacityValues = 256 << 20;
    return std::make_unique<LateDevice>(gpu, kCapacityValues);
  }
};

}  // namespace
}  // namespace lockstep

lockstep::GpuBackend* LockstepGpuBackend() {
  static lockstep::LateBackend backend;
  return &backend;
}
