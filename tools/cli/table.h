#pragma once

#include <string>
#include <vector>

#include "base/shape.h"

namespace lockstep {

// Rows of equally many cells as aligned text. The columns in `numbers` are aligned to the right.
std::string Table(const std::vector<std::vector<std::string>>& rows, Range numbers);

}  // namespace lockstep
