// The names of a .rec file's classes, which `lockstep pack` keeps in a file beside it.

#pragma once

#include <string>
#include <vector>

#include "base/status.h"

namespace lockstep {

// "train.classes" for "train.rec".
std::string ClassListPathOf(const std::string& records);

// False for a file of that name that a user has made, and for none.
bool IsClassList(const std::string& path);

// The size of the .rec shows a list that another program's .rec has come to stand beside.
std::string ClassListText(const std::vector<std::string>& classes, int64_t record_bytes);
absl::StatusOr<std::vector<std::string>> ReadClassList(const std::string& path,
                                                       int64_t record_bytes);

}  // namespace lockstep
