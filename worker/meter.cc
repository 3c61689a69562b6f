#include "worker/meter.h"

#include <utility>

#include "base/clock.h"
#include "base/host.h"

namespace lockstep {

using proto::Heartbeat;

void Meter::AccountTime() {
  const absl::Time now = MonotonicNow();
  const double seconds = absl::ToDoubleSeconds(now - std::exchange(since_, now));
  if (progress_.activity() == Heartbeat::DATA)
    progress_.set_data_seconds(progress_.data_seconds() + seconds);
  if (progress_.activity() == Heartbeat::COMPUTE)
    progress_.set_compute_seconds(progress_.compute_seconds() + seconds);
  if (progress_.activity() == Heartbeat::WAITING)
    progress_.set_waiting_seconds(progress_.waiting_seconds() + seconds);
}

void Meter::SetActivity(Heartbeat::Activity activity, int server) {
  const std::scoped_lock lock(mutex_);
  AccountTime();
  progress_.set_activity(activity);
  progress_.clear_waiting_for();
  if (server >= 0) progress_.add_waiting_for(server);
}

void Meter::SetStep(int64_t step) {
  const std::scoped_lock lock(mutex_);
  progress_.set_step(step);
}

void Meter::AddSamples(int64_t samples) {
  const std::scoped_lock lock(mutex_);
  progress_.set_samples(progress_.samples() + samples);
}

void Meter::SetTraffic(int64_t tcp_bytes, int64_t dropped_messages) {
  const std::scoped_lock lock(mutex_);
  progress_.set_tcp_bytes(tcp_bytes);
  progress_.set_dropped_messages(dropped_messages);
}

Heartbeat Meter::Read() {
  const std::scoped_lock lock(mutex_);
  AccountTime();
  progress_.set_peak_memory_bytes(PeakMemoryBytes());
  return progress_;
}

}  // namespace lockstep
