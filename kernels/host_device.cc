#include "kernels/host_device.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>

namespace lockstep {

absl::StatusOr<HostBuffer> HostDevice::AllocateHost(int64_t values) {
  constexpr int64_t kHugePageBytes = 2 << 20;
  const int64_t bytes = std::max<int64_t>(values, 1) * int64_t{sizeof(float)};
  const int64_t alignment = bytes >= kHugePageBytes ? kHugePageBytes : 64;
  void* memory = nullptr;
  if (posix_memalign(&memory, alignment, bytes) != 0) return OutOfMemory("the host", bytes);
  if (alignment == kHugePageBytes) madvise(memory, bytes, MADV_HUGEPAGE);
  HostBuffer buffer = {{static_cast<float*>(memory), static_cast<size_t>(values)},
                       {memory, std::free}};
  std::ranges::fill(buffer.values, 0.0F);
  return buffer;
}

absl::StatusOr<DeviceBuffer> HostDevice::Allocate(int64_t values) {
  ASSIGN_OR_RETURN(HostBuffer buffer, AllocateHost(values));
  return DeviceBuffer{DevicePtr(buffer.values.data()), std::move(buffer.owner)};
}

void HostDevice::Upload(std::span<const float> from, DevicePtr to) {
  std::ranges::copy(from, to.as());
}

void HostDevice::Download(DevicePtr from, std::span<float> to) {
  std::copy_n(from.as(), to.size(), to.begin());
}

}  // namespace lockstep
