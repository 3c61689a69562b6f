// What all processes of a job must agree on.

#pragma once

#include <algorithm>
#include <cstdint>

#include "absl/time/time.h"

namespace lockstep {

// Raise it with any change to the messages or to the arithmetic that nodes must share.
inline constexpr uint32_t kProtocolVersion = 5;

// How much longer than for any other peer a node waits for its scheduler, so that another one can
// take over.
inline constexpr absl::Duration kTimeForTakeover = absl::Seconds(10);
// For each direction between the scheduler and a node. It is over an hour of heartbeats.
inline constexpr int kSchedulerQueueMessages = 1 << 15;

// Heartbeats also carry progress, and are how a closed connection is noticed, so they are frequent.
inline absl::Duration HeartbeatInterval(absl::Duration node_timeout) {
  return std::min(absl::Milliseconds(250), node_timeout / 5);
}

}  // namespace lockstep
