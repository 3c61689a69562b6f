// Code that takes bytes from outside. Given any bytes it must return, without a crash.

#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace lockstep {

struct FuzzTarget {
  std::string name;
  bool (*run)(std::string_view bytes);  // Whether the bytes were accepted.
  std::vector<std::string> seeds;       // Each is accepted.
};

std::vector<FuzzTarget> FileTargets();
std::vector<FuzzTarget> MessageTargets();

inline std::vector<FuzzTarget> AllFuzzTargets() {
  std::vector<FuzzTarget> targets = FileTargets();
  for (FuzzTarget& target : MessageTargets()) targets.push_back(std::move(target));
  return targets;
}

}  // namespace lockstep
