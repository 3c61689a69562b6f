#pragma once

#include <vector>

#include "absl/time/time.h"
#include "base/bytes.h"
#include "proto/control.pb.h"
#include "proto/exchange.pb.h"

namespace lockstep {

// What a server's core wants sent.
struct ServerEffects {
  struct ToWorker {
    int worker = 0;
    proto::Exchange message;
    Bytes payload;
  };
  struct ToScheduler {
    proto::Control message;
    Bytes payload;
  };

  proto::Control& Tell(Bytes payload = {}) {
    return to_scheduler.emplace_back(proto::Control(), std::move(payload)).message;
  }

  std::vector<ToWorker> to_workers;
  std::vector<ToScheduler> to_scheduler;
};

// A server's decisions, for a job of plans or for one of keys. It takes an event and the time, and
// says what to send; it has no socket, thread or clock. A message that makes no sense is counted
// and changes nothing.
class Service {
 public:
  struct Sender {
    int rank = 0;
    Bytes memory;  // Empty unless the worker shares it.
  };

  virtual ~Service() = default;

  virtual void OnControl(const proto::Control& message, const Bytes& payload, absl::Time now,
                         ServerEffects& effects) = 0;
  virtual void OnExchange(const Sender& from, const proto::Exchange& message, const Bytes& payload,
                          absl::Time now, ServerEffects& effects) = 0;
  // For a heartbeat, which also takes along any reports that have been held back.
  virtual proto::Heartbeat Progress(ServerEffects& effects) = 0;
};

}  // namespace lockstep
