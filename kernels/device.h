// What a worker needs from the hardware that it computes on.
//
// The host never reads or writes device memory; it uploads and downloads. Work is queued on streams
// and may run at any later time, so order between streams, and with the host, comes only from
// events. The CPU does everything at once, but callers must not rely on that.

#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "base/status.h"
#include "kernels/device_ptr.h"
#include "kernels/kernels.h"

namespace lockstep {

struct DeviceBuffer {
  DevicePtr ptr;
  std::shared_ptr<void> owner;
};

// Host memory that the device copies to and from at full speed.
struct HostBuffer {
  std::span<float> values;
  std::shared_ptr<void> owner;
};

enum class Stream : uint8_t { kCompute, kCopy };

// A point in a stream's work. The default is one that has passed.
struct Event {
  Stream stream = Stream::kCompute;
  uint64_t number = 0;
};

// It belongs to the thread that made it, and must outlive its buffers.
class Device {
 public:
  virtual ~Device() = default;

  // Such as "cpu (oneDNN, AVX2)".
  virtual std::string Description() const = 0;

  // Both give zeroed memory. Sizes count 4-byte values.
  virtual absl::StatusOr<DeviceBuffer> Allocate(int64_t values) = 0;
  virtual absl::StatusOr<HostBuffer> AllocateHost(int64_t values) = 0;

  // These run on the copy stream. The host's side is in use until a later event has passed.
  virtual void Upload(std::span<const float> from, DevicePtr to) = 0;
  virtual void Download(DevicePtr from, std::span<float> to) = 0;

  // They run on the compute stream.
  virtual Kernels& kernels() = 0;

  // Marks the end of what `stream` has been given so far.
  virtual Event Record(Stream stream) = 0;
  // What `stream` is given from now on starts only when `event` has passed.
  virtual void Await(Stream stream, Event event) = 0;
  virtual bool HasPassed(Event event) = 0;
  // Blocks until `event` has passed. Reports the first failure of any work, however early.
  virtual absl::Status Synchronize(Event event) = 0;
};

}  // namespace lockstep
