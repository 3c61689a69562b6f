#pragma once

#include <chrono>

#include "absl/time/time.h"

namespace lockstep {

// The time for deadlines and speeds. It never jumps, and means nothing on another host.
inline absl::Time MonotonicNow() {
  return absl::UnixEpoch() + absl::FromChrono(std::chrono::steady_clock::now().time_since_epoch());
}

}  // namespace lockstep
