#pragma once

#include "data/image.h"

namespace lockstep {

bool StartsLikeBmp(std::string_view start);

// To RGB, from Windows' uncompressed kinds: a palette of 1, 4 or 8 bits, or 16, 24 or 32 bits.
absl::StatusOr<Image> DecodeBmp(std::string_view bytes);

}  // namespace lockstep
