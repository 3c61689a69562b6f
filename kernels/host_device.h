#pragma once

#include "kernels/device.h"

namespace lockstep {

// A device whose memory is the host's and whose streams run at once.
class HostDevice : public Device {
 public:
  absl::StatusOr<DeviceBuffer> Allocate(int64_t values) override;
  absl::StatusOr<HostBuffer> AllocateHost(int64_t values) override;
  void Upload(std::span<const float> from, DevicePtr to) override;
  void Download(DevicePtr from, std::span<float> to) override;
  Event Record(Stream stream) override { return {stream, 0}; }
  void Await(Stream /*stream*/, Event /*event*/) override {}
  bool HasPassed(Event /*event*/) override { return true; }
};

}  // namespace lockstep
