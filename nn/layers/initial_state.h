#pragma once

#include <optional>
#include <string>

#include "nn/builder.h"

namespace lockstep {

// The value that a recurrent layer's state `name` starts from, or nothing for zeros. `source` is as
// the model file has it. The result has the shape and the layout of `state`.
absl::StatusOr<std::optional<int>> AddInitialState(const std::string& name,
                                                   const std::string& source, const Value& state,
                                                   GraphBuilder& builder);

}  // namespace lockstep
