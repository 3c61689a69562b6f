#include "tests/simulation/network.h"

namespace lockstep {

SimulatedNetwork::End* SimulatedNetwork::Connect(Process* caller, Process* listener) {
  End& first = ends_.emplace_back(caller);
  End& second = ends_.emplace_back(listener);
  first.is_caller = true;
  first.other = &second;
  second.other = &first;
  return &first;
}

Session<std::shared_ptr<const SimulatedNetwork::Message>>::Wire SimulatedNetwork::WireFrom(
    End* from) {
  return [this, from](Stamp stamp, const std::shared_ptr<const Message>& message) {
    End* caller = from->is_caller ? from : from->other;
    if (now_ < caller->broken_until) return;
    if (Chance(fault_rate_)) {  // The connection breaks, and the caller makes it again.
      ++faults;
      const absl::Duration outage = Delay(absl::Milliseconds(100));
      caller->broken_until = now_ + outage;
      After(outage, caller->process,
            [this, caller] { caller->session.Reconnected(WireFrom(caller)); });
      return;
    }
    for (int copies = Chance(2 * fault_rate_) ? 2 : 1; copies > 0; --copies) {
      After(Delay(absl::Milliseconds(30)), from->other->process,
            [this, to = from->other, stamp, message] {
              if (to->frame_handler) {
                to->frame_handler(stamp, message);
                return;
              }
              for (const auto& due : to->session.Take(stamp, message, WireFrom(to))) {
                if (!to->process->is_dead) to->handler(*due);
              }
            });
    }
  };
}

void SimulatedNetwork::Send(End* from, Message message) {
  from->session.Send(std::make_shared<const Message>(std::move(message)), WireFrom(from));
}

void SimulatedNetwork::Reconnect(End* caller, Process* listener) {
  caller->other->process = listener;
  After(Delay(absl::Milliseconds(200)), caller->process,
        [this, caller] { caller->session.Reconnected(WireFrom(caller)); });
}

void SimulatedNetwork::After(absl::Duration delay, Process* process, std::function<void()> action) {
  actions_.emplace(now_ + delay, std::pair(process, std::move(action)));
}

bool SimulatedNetwork::Step() {
  if (actions_.empty()) return false;
  auto next = actions_.extract(actions_.begin());
  now_ = next.key();
  const Process* process = next.mapped().first;
  if (process != nullptr && process->is_dead) return true;
  if (process != nullptr && process->paused_until > now_) {
    next.key() = process->paused_until;
    actions_.insert(std::move(next));
  } else {
    next.mapped().second();
  }
  return true;
}

}  // namespace lockstep
