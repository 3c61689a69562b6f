#pragma once

#include "proto/control.pb.h"

namespace lockstep {

// Whether `message` brings weights that are loaded or saved. Such cargo has a connection of its own
// between a node and the scheduler. It is not ordered with the other messages, so it names its
// generation; and a takeover loses what is under way, so the successor asks for that again.
inline bool IsCargo(const proto::Control& message) {
  return (message.has_load() && !message.load().is_drawn()) || message.has_fetched() ||
         message.has_piece();
}

}  // namespace lockstep
