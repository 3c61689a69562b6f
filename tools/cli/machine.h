#pragma once

#include "base/text.h"

namespace lockstep {

// What all usable cores can do together: "gflops" of fused multiply-adds, and the
// "gigabytes_per_second" that they read and write in memory beyond any cache.
Figures MeasureMachine();

}  // namespace lockstep
