#pragma once

#include "kernels/device.h"

namespace lockstep {

// A device whose memory is the host's and whose streams run at once.
class HostDevice : public Device {
 public:
  bool WantsSmallPieces() const override { return true; }
  bool RedoesNormalizations() const override { return true; }
  bool FoldsNormalizations() const override { return true; }
  absl::StatusOr<DeviceBuffer> Allocate(int64_t values) override;
  absl::StatusOr<HostBuffer> AllocateHost(int64_t values) override;
  void Upload(std::span<const float> from, DevicePtr to) override;
  void Download(DevicePtr from, std::span<float> to) override;
  void Pin(std::span<float> /*host*/) override {}
  void SendTo(Device& /*peer*/, int64_t count, DevicePtr from, DevicePtr to) override {
    kernels().Copy(count, from, to);
  }
  Event Record(Stream stream) override { return {stream, 0}; }
  void Await(Stream /*stream*/, Event /*event*/) override {}
  bool HasPassed(Event /*event*/) override { return true; }
};

}  // namespace lockstep
