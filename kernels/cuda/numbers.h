#pragma once

#include "base/cuda_mark.h"
#include "kernels/device_ptr.h"

namespace lockstep::cuda {

// An array of floats or of bfloat16, for a kernel that takes both. All threads branch alike.
class Numbers {
 public:
  Numbers() = default;
  // NOLINTNEXTLINE(google-explicit-constructor)
  Numbers(DevicePtr array) : address_(array.address()), is_bfloat16_(array.is_bfloat16()) {}

  LOCKSTEP_HOST_DEVICE bool is_null() const { return address_ == nullptr; }
  LOCKSTEP_HOST_DEVICE float operator[](int64_t i) const {
    if (is_bfloat16_) return static_cast<const Bfloat16*>(address_)[i];
    return static_cast<const float*>(address_)[i];
  }
  LOCKSTEP_HOST_DEVICE void Set(int64_t i, float value) const {
    if (is_bfloat16_) {
      static_cast<Bfloat16*>(address_)[i] = Bfloat16::Of(value);
    } else {
      static_cast<float*>(address_)[i] = value;
    }
  }

 private:
  void* address_ = nullptr;
  bool is_bfloat16_ = false;
};

}  // namespace lockstep::cuda
