#pragma once

#include <deque>
#include <vector>

#include "kernels/kernels.h"

namespace lockstep {

// Floats on the host that stand in for the bfloat16 arrays of one call. That defines such a call:
// it computes as in float32, and rounds each result once. Null stays null.
class Widened {
 public:
  // `kernels` must outlive it.
  explicit Widened(Kernels& kernels) : kernels_(kernels) {}
  Widened(const Widened&) = delete;
  // Writes the outputs.
  ~Widened() {
    for (Copy& copy : copies_) {
      if (copy.output)
        kernels_.Round(std::ssize(copy.values), DevicePtr(copy.values.data()), copy.output);
    }
  }

  // Floats are rounded too, as weights must be.
  DevicePtr In(DevicePtr array, int64_t count) {
    if (!array) return {};
    const DevicePtr copy(copies_.emplace_back(std::vector<float>(count)).values.data());
    kernels_.Round(count, array, copy);
    return copy;
  }
  DevicePtr Out(DevicePtr array, int64_t count) {
    if (!array) return {};
    return DevicePtr(copies_.emplace_back(std::vector<float>(count), array).values.data());
  }

 private:
  struct Copy {
    std::vector<float> values;
    DevicePtr output;
  };

  Kernels& kernels_;
  std::deque<Copy> copies_;
};

}  // namespace lockstep
