#pragma once

#include <string>
#include <vector>

namespace lockstep {

// The body of `lockstep launch --help`: examples, and then all of `flags` under headings.
std::string LaunchHelp(std::vector<std::string> flags);

}  // namespace lockstep
