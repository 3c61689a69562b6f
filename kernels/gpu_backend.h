// The interface of the library that drives GPUs. It is loaded on demand, so that one installed tree
// runs on hosts with and without them.

#pragma once

#include <memory>
#include <string>
#include <vector>

#include "kernels/device.h"

namespace lockstep {

struct Gpu {
  std::string name;
  std::string id;  // The same in every process that sees this GPU.
};

class GpuBackend {
 public:
  virtual ~GpuBackend() = default;

  // At least one, or an error that says what is missing.
  virtual absl::StatusOr<std::vector<Gpu>> FindGpus() = 0;

  // `fast_math` allows TF32, and algorithms whose results vary from run to run.
  virtual absl::StatusOr<std::unique_ptr<Device>> Open(int gpu, bool fast_math) = 0;
};

}  // namespace lockstep

// The library's one entry. Both sides come from the same build, so C++ types may cross.
extern "C" lockstep::GpuBackend* LockstepGpuBackend();
