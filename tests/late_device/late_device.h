#pragma once

#include <array>
#include <deque>
#include <functional>
#include <random>

#include "kernels/device.h"
#include "tests/late_device/deferred_kernels.h"

namespace lockstep {

// A device that is as awkward as a GPU may be, and computes with the CPU's kernels.
//
// Its memory is protected except while its own work runs, so the host crashes if it touches it.
// Work runs only when something waits for it, or by the chance that `seed` gives, so a missing wait
// shows as wrong numbers.
class LateDevice : public Device, private DeferredKernels {
 public:
  LateDevice(uint32_t seed, int64_t capacity_values);

  bool WantsSmallPieces() const override { return true; }  // As the CPU, for the same bits.
  absl::StatusOr<DeviceBuffer> Allocate(int64_t values) override;
  absl::StatusOr<HostBuffer> AllocateHost(int64_t values) override {
    return cpu_->AllocateHost(values);
  }
  void Upload(std::span<const float> from, DevicePtr to) override;
  void Download(DevicePtr from, std::span<float> to) override;
  void Pin(std::span<float> /*host*/) override {}
  void SendTo(Device& peer, int64_t count, DevicePtr from, DevicePtr to) override;
  Kernels& kernels() override { return *this; }
  Event Record(Stream stream) override;
  void Await(Stream stream, Event event) override;
  bool HasPassed(Event event) override;
  absl::Status Synchronize(Event event) override;

 private:
  struct Queue {
    std::deque<std::function<void()>> work;
    uint64_t done = 0;
  };

  void Defer(std::function<void(Kernels&)> call) override;
  void Enqueue(Stream stream, std::function<void()> work);
  void RunUntil(Event event);
  void WithMemoryOpen(const std::function<void()>& work);
  Queue& QueueOf(Stream stream) { return queues_[static_cast<size_t>(stream)]; }

  const std::unique_ptr<Device> cpu_;
  const int64_t capacity_values_;
  const std::shared_ptr<float> memory_;
  int64_t used_values_ = 0;
  std::array<Queue, 2> queues_;
  std::mt19937 random_;
};

}  // namespace lockstep
