// What a worker needs from the hardware that it computes on.
//
// The host never reads or writes device memory; it uploads and downloads. Work is queued on streams
// and may run at any later time, so order between streams, and with the host, comes only from
// events. The CPU does everything at once, but callers must not rely on that.

#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "absl/time/time.h"
#include "base/status.h"
#include "base/text.h"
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

// How long the host waits for a device before it gives up.
inline constexpr absl::Duration kLongestDeviceWait = absl::Hours(1);

// `where` is such as "GPU 0".
inline absl::Status OutOfMemory(std::string_view where, int64_t bytes) {
  return Failure(where, " is out of memory for ", BytesText(bytes),
                 " more; more --slices, in a new run, make each slice smaller");
}

// One thread at a time uses it, and it must outlive its buffers.
class Device {
 public:
  virtual ~Device() = default;

  // Whether a batch runs faster in pieces that fit a core's cache than all at once.
  virtual bool WantsSmallPieces() const = 0;
  // Whether training saves memory by making a BatchNorm's output again for the backward pass. Its
  // kernels must then keep the batch's statistics in the form that inference reads.
  virtual bool RedoesNormalizations() const { return false; }
  // Whether inference gains by Kernels::NormalizedConv.
  virtual bool FoldsNormalizations() const { return false; }

  // Both give zeroed memory. Sizes count 4-byte values.
  virtual absl::StatusOr<DeviceBuffer> Allocate(int64_t values) = 0;
  virtual absl::StatusOr<HostBuffer> AllocateHost(int64_t values) = 0;

  // These run on the copy stream. The host's side is in use until a later event has passed.
  virtual void Upload(std::span<const float> from, DevicePtr to) = 0;
  virtual void Download(DevicePtr from, std::span<float> to) = 0;

  // Says that `host` will be copied to often, and stays allocated for as long as the device lives.
  virtual void Pin(std::span<float> host) = 0;

  // Copies to a device of the same kind, on this one's compute stream. What the peer's compute
  // stream is given from now on waits for that.
  virtual void SendTo(Device& peer, int64_t count, DevicePtr from, DevicePtr to) = 0;

  // They run on the compute stream.
  virtual Kernels& kernels() = 0;

  // Marks the end of what `stream` has been given so far.
  virtual Event Record(Stream stream) = 0;
  // What `stream` is given from now on starts only when `event` has passed.
  virtual void Await(Stream stream, Event event) = 0;
  // It may be late to say so, and after a failure it never does: the work has not been done.
  virtual bool HasPassed(Event event) = 0;
  // Blocks until `event` has passed. Reports the first failure of any work, however early.
  virtual absl::Status Synchronize(Event event) = 0;
};

}  // namespace lockstep
