#pragma once

#include <string>

#include "base/file.h"

namespace lockstep {

// The installed tree that this program runs from, as its manifest lists it.
struct Tree {
  static absl::StatusOr<Tree> Own();

  std::string Program(std::string_view name) const { return root / "bin" / name; }

  std::filesystem::path root;
  std::string id;  // A hash of its content.
  std::vector<std::string> files;
};

}  // namespace lockstep
