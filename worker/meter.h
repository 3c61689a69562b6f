#pragma once

#include <mutex>

#include "absl/time/time.h"
#include "proto/control.pb.h"

namespace lockstep {

// What the training thread is doing and where its time has gone, for the heartbeat. Thread-safe.
class Meter {
 public:
  // `server` is the one waited for, if any.
  void SetActivity(proto::Heartbeat::Activity activity, int server = -1);
  void SetStep(int64_t step);
  void AddSamples(int64_t samples);
  void SetTraffic(int64_t tcp_bytes, int64_t dropped_messages);

  proto::Heartbeat Read();

 private:
  void AccountTime();

  std::mutex mutex_;
  proto::Heartbeat progress_;
  absl::Time since_;
};

}  // namespace lockstep
