#pragma once

#include <cstdint>
#include <cstdlib>
#include <type_traits>

#include "base/bfloat16.h"

namespace lockstep {

// An address in a device's memory, of floats, or int32 where a kernel says so; or of bfloat16, for
// the kernels that take those. Only the device's own kernels may look behind it.
class DevicePtr {
 public:
  DevicePtr() = default;
  explicit DevicePtr(void* address, bool is_bfloat16 = false)
      : address_(static_cast<char*>(address)), is_bfloat16_(is_bfloat16 && address != nullptr) {}

  // Null stays null, so that an absent tensor's parts are absent too.
  DevicePtr operator+(int64_t values) const {
    return address_ == nullptr
               ? *this
               : DevicePtr(address_ + values * (is_bfloat16_ ? 2 : 4), is_bfloat16_);
  }
  explicit operator bool() const { return address_ != nullptr; }
  bool operator==(const DevicePtr&) const = default;

  bool is_bfloat16() const { return is_bfloat16_; }
  // The same memory, to hold bfloat16 or floats.
  DevicePtr Holding(bool bfloat16) const { return DevicePtr(address_, bfloat16); }

  void* address() const { return address_; }
  // Taking one type for the other would give wrong numbers, so it ends the process.
  template <typename T = float>
  T* as() const {
    if (address_ != nullptr && is_bfloat16_ != std::is_same_v<T, Bfloat16>) std::abort();
    return reinterpret_cast<T*>(address_);
  }

 private:
  char* address_ = nullptr;
  bool is_bfloat16_ = false;
};

}  // namespace lockstep
