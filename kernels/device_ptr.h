#pragma once

#include <cstdint>

namespace lockstep {

// An address in a device's memory, of 4-byte values: floats, or int32 where a kernel says so.
// Only the device's own kernels may look behind it.
class DevicePtr {
 public:
  DevicePtr() = default;
  explicit DevicePtr(void* address) : address_(static_cast<float*>(address)) {}

  // Null stays null, so that an absent tensor's parts are absent too.
  DevicePtr operator+(int64_t values) const {
    return address_ == nullptr ? *this : DevicePtr(address_ + values);
  }
  explicit operator bool() const { return address_ != nullptr; }
  bool operator==(const DevicePtr&) const = default;

  template <typename T = float>
  T* as() const {
    return reinterpret_cast<T*>(address_);
  }

 private:
  float* address_ = nullptr;
};

}  // namespace lockstep
