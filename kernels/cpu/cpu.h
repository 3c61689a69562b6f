#pragma once

#include <memory>
#include <string>

#include "kernels/device.h"

namespace lockstep {

// The tuned CPU path. It picks its instructions at run time, and computes on the calling thread and
// `threads` - 1 others. The last bits of its results depend on both.
std::unique_ptr<Device> MakeCpuDevice(int threads);

std::string CpuDescription();

// What oneDNN's convolutions have. With none, the device widens their arrays to floats.
enum class Bfloat16Support : uint8_t { kNone, kEmulated, kAvx512, kAmx };
Bfloat16Support CpuBfloat16();

}  // namespace lockstep
