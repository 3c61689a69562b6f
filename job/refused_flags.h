#pragma once

#include <string_view>

namespace lockstep {

// For a flag that people know from elsewhere and that Lockstep lacks: what to do instead. Empty for
// any other name.
std::string_view WhyFlagIsRefused(std::string_view name);

}  // namespace lockstep
