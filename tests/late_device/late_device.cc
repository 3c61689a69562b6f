#include "tests/late_device/late_device.h"

#include <glog/logging.h>
#include <sys/mman.h>

#include "base/shape.h"
#include "kernels/cpu/cpu.h"

namespace lockstep {
namespace {

std::shared_ptr<float> Reserve(size_t bytes) {
  void* memory =
      mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  PCHECK(memory != MAP_FAILED);
  madvise(memory, bytes, MADV_HUGEPAGE);  // Fewer pages to protect.
  return {static_cast<float*>(memory), [bytes](float* made) { munmap(made, bytes); }};
}

}  // namespace

LateDevice::LateDevice(uint32_t seed, int64_t capacity_values)
    : cpu_(MakeCpuDevice(1)),
      capacity_values_(capacity_values),
      memory_(Reserve(capacity_values * sizeof(float))),
      random_(seed) {}

absl::StatusOr<DeviceBuffer> LateDevice::Allocate(int64_t values) {
  if (used_values_ + values > capacity_values_)
    return OutOfMemory("the late device", values * int64_t{sizeof(float)});
  return DeviceBuffer{
      DevicePtr(memory_.get() + std::exchange(used_values_, used_values_ + RoundUp(values, 16))),
      memory_};
}

void LateDevice::WithMemoryOpen(const std::function<void()>& work) {
  PCHECK(mprotect(memory_.get(), capacity_values_ * sizeof(float), PROT_READ | PROT_WRITE) == 0);
  work();
  PCHECK(mprotect(memory_.get(), capacity_values_ * sizeof(float), PROT_NONE) == 0);
}

void LateDevice::Enqueue(Stream stream, std::function<void()> work) {
  QueueOf(stream).work.push_back(std::move(work));
  // Now and then this stream races ahead of the other.
  if (random_() % 8 == 0) RunUntil(Record(stream));
}

void LateDevice::RunUntil(Event event) {
  for (Queue& queue = QueueOf(event.stream); queue.done < event.number; ++queue.done) {
    queue.work.front()();
    queue.work.pop_front();
  }
}

void LateDevice::Defer(std::function<void(Kernels&)> call) {
  Enqueue(Stream::kCompute,
          [this, call = std::move(call)] { WithMemoryOpen([&] { call(cpu_->kernels()); }); });
}

void LateDevice::Upload(std::span<const float> from, DevicePtr to) {
  Enqueue(Stream::kCopy, [=, this] { WithMemoryOpen([&] { cpu_->Upload(from, to); }); });
}

void LateDevice::Download(DevicePtr from, std::span<float> to) {
  Enqueue(Stream::kCopy, [=, this] { WithMemoryOpen([&] { cpu_->Download(from, to); }); });
}

void LateDevice::SendTo(Device& peer, int64_t count, DevicePtr from, DevicePtr to) {
  auto& other = static_cast<LateDevice&>(peer);
  Defer([=, &other](Kernels& kernels) {
    other.WithMemoryOpen([&] { kernels.Copy(count, from, to); });
  });
  other.Enqueue(Stream::kCompute, [this, sent = Record(Stream::kCompute)] { RunUntil(sent); });
}

Event LateDevice::Record(Stream stream) {
  return {stream, QueueOf(stream).done + QueueOf(stream).work.size()};
}

void LateDevice::Await(Stream stream, Event event) {
  Enqueue(stream, [=, this] { RunUntil(event); });
}

bool LateDevice::HasPassed(Event event) { return QueueOf(event.stream).done >= event.number; }

absl::Status LateDevice::Synchronize(Event event) {
  RunUntil(event);
  return cpu_->Synchronize({});
}

}  // namespace lockstep
