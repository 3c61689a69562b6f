// MXNet's .params files.

#pragma once

#include "base/safetensors.h"

namespace lockstep {

bool IsMxnetParams(std::string_view file);

// The tensors point into `file`, and get PyTorch's names: "arg:bn0_gamma" becomes "bn0.weight".
absl::StatusOr<StoredTensors> ParseMxnetParams(const Bytes& file);

}  // namespace lockstep
