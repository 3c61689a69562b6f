#pragma once

#include <span>
#include <string_view>

#include "base/status.h"

namespace lockstep {

// Bytes that outlast the scheduler's process, though not its host. No call waits for a disk. If the
// process dies in a call, all of that call counts or none. After an error the journal is void until
// it is replaced.
class Journal {
 public:
  virtual ~Journal() = default;
  virtual absl::Status Replace(std::span<const std::string_view> parts) = 0;
  virtual absl::Status Append(std::span<const std::string_view> parts) = 0;
};

}  // namespace lockstep
