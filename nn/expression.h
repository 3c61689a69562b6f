// The arithmetic of model files: sums and differences of products of numbers and variables.

#pragma once

#include <map>
#include <string>
#include <string_view>

#include "base/status.h"

namespace lockstep {

using Variables = std::map<std::string, double>;

absl::StatusOr<double> Evaluate(std::string_view expression, const Variables& variables);

// "name = expression"
absl::StatusOr<std::pair<std::string, double>> EvaluateAssignment(std::string_view assignment,
                                                                  const Variables& variables);

}  // namespace lockstep
