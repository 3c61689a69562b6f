#pragma once

#include "kernels/specs.h"

namespace lockstep {

// Calls visit(output, tap, input) for each position of the output, in order, and each tap of the
// window that falls inside the input. Positions count through the whole batch.
template <typename Visit>
void ForEachTap(int64_t batch, const Window& window, Visit visit) {
  const Dims sizes = window.output();
  const auto coordinates = [](int64_t flat, const Dims& dims) {
    return Dims{flat / (dims[1] * dims[2]) % dims[0], flat / dims[2] % dims[1], flat % dims[2]};
  };
  for (int64_t output = 0; output < batch * Volume(sizes); ++output) {
    const Dims at = coordinates(output, sizes);
    for (int64_t tap = 0; tap < Volume(window.kernel); ++tap) {
      const Dims offset = coordinates(tap, window.kernel);
      int64_t input = output / Volume(sizes);
      bool inside = true;
      for (int i = 0; i < 3; ++i) {
        const int64_t position =
            at[i] * window.stride[i] + offset[i] * window.dilation[i] - window.padding[i];
        inside = inside && position >= 0 && position < window.input[i];
        input = input * window.input[i] + position;
      }
      if (inside) visit(output, tap, input);
    }
  }
}

}  // namespace lockstep
