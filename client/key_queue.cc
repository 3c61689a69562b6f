#include "client/key_queue.h"

#include <algorithm>

#include "protocol/shared_values.h"

namespace lockstep {

KeyQueue::Handle KeyQueue::Begin(std::string what, int priority, Handle list) {
  if (!what.empty()) connections_.meter().AddSamples(1);  // So that the scheduler sees progress.
  calls_.emplace_hint(calls_.end(), ++last_handle_,
                      Call{std::move(what), priority, /*open_parts=*/1, list});
  if (list != 0) ++calls_[list].open_parts;
  return last_handle_;
}

void KeyQueue::Add(Handle handle, Part&& part) {
  constexpr size_t kBytesAsCostlyAsAPart = 1024;
  Call& call = calls_[handle];
  ++call.open_parts;
  ++unsent_parts_;
  unpumped_bytes_ += std::max(part.value_bytes, kBytesAsCostlyAsAPart);
  call.reads = call.reads || part.take != nullptr;
  const LaneId id = {part.request.key(), part.request.piece()};
  Lane& lane = lanes_[id];
  lane.parts.emplace_back(handle, std::move(part));
  if (lane.parts.size() == 1)
    ready_.emplace_hint(ready_.end(), -int64_t{call.priority}, handle, id);
}

void KeyQueue::End(Handle handle) {
  while (handle != 0) {
    const auto call = calls_.find(handle);
    if (--call->second.open_parts > 0) return;
    handle = call->second.list;
    calls_.erase(call);
  }
}

std::string KeyQueue::WhatOf(Handle handle) const {
  const auto call = calls_.lower_bound(handle);
  return (call->second.what.empty() ? std::next(call) : call)->second.what;
}

void KeyQueue::SendWhatMayGo() {
  constexpr int kPiecesInFlight = 8;
  for (auto entry = ready_.begin(); entry != ready_.end() && status_.ok();) {
    const LaneId id = std::get<LaneId>(*entry);
    Lane& lane = lanes_[id];
    Part& part = lane.parts.front().second;
    if (!PieceBatch::IsSmall(part.value_bytes)) {
      int& in_flight = in_flight_[{id.first, part.server}];
      if (in_flight >= kPiecesInFlight && !part.payload.empty() && !is_flushing_) {
        ++entry;
        continue;
      }
      ++in_flight;
    }
    ready_.erase(entry++);
    --unsent_parts_;
    lane.is_in_flight = true;
    // No round can change a piece while this worker takes part and has not pushed.
    const bool is_at_hand = part.request.action() == Request::PULL && !part.request.has_array() &&
                            !lane.shared_values.empty();
    if (!is_at_hand) Send(part);
    if (is_at_hand || part.request.more()) {
      status_.Update(Finish(id, lane, {}, lane.shared_values));
      entry = ready_.begin();
    }
  }
  for (int server = 0; server < std::ssize(batches_); ++server) SendBatch(server);
}

void KeyQueue::Send(Part& part) {
  ++events_;
  if (PieceBatch::Suits(part.value_bytes, part.request.shared(), part.payload)) {
    Batch& batch = batches_[part.server];
    if (part.request.action() == Request::PUSH && part.optimizer != batch.optimizer) {
      SendBatch(part.server);
      batch.optimizer = part.optimizer;
    }
    batch.pieces.Add(part.request, part.value_bytes, std::exchange(part.payload, {}));
    if (batch.pieces.is_full()) SendBatch(part.server);
    return;
  }
  SendBatch(part.server);
  proto::Exchange message;
  *message.mutable_keys()->mutable_piece() = part.request;
  if (part.optimizer) *message.mutable_keys()->mutable_optimizer() = *part.optimizer;
  connections_.Send(part.server, message, std::exchange(part.payload, {}));
}

void KeyQueue::SendBatch(int server) {
  Batch& batch = batches_[server];
  if (batch.pieces.empty()) return;
  proto::Exchange message;
  const Bytes payload = batch.pieces.MoveInto(*message.mutable_keys());
  if (batch.optimizer) *message.mutable_keys()->mutable_optimizer() = *batch.optimizer;
  connections_.Send(server, message, payload);
}

absl::Status KeyQueue::Finish(const LaneId& id, Lane& lane, const Request& answer,
                              const Bytes& values) {
  const auto& [handle, part] = lane.parts.front();
  if (part.take && !part.take(answer, values))
    return Failure("server ", part.server, " sent other values than were asked for");
  lane.is_in_flight = false;
  if (!PieceBatch::IsSmall(part.value_bytes)) --in_flight_[{id.first, part.server}];
  End(handle);
  lane.parts.pop_front();
  if (lane.parts.empty()) return absl::OkStatus();
  const Handle next = lane.parts.front().first;
  ready_.emplace(-int64_t{calls_[next].priority}, next, id);
  return absl::OkStatus();
}

absl::Status KeyQueue::Take(int server, const proto::KeyMessage& message, const Bytes& payload) {
  ++events_;
  ++received_[server];
  if (message.has_piece()) return TakePiece(server, message.piece(), payload);
  if (!message.has_batch()) {
    --answers_owed_;
    last_answer_ = message;
    return absl::OkStatus();
  }
  absl::Status status;
  const auto take = [&](const Request& answer, const Bytes& values) {
    status = TakePiece(server, answer, values);
    return status.ok();
  };
  if (!PieceBatch::ForEach(message.batch(), payload, take))
    status.Update(Failure("server ", server, " sent fewer values than it announced"));
  return status;
}

absl::Status KeyQueue::TakePiece(int server, const Request& answer, const Bytes& payload) {
  const auto entry = lanes_.find(LaneId(answer.key(), answer.piece()));
  if (entry == lanes_.end() || !entry->second.is_in_flight)
    return Failure("server ", server, " answered what was not asked");
  auto& [id, lane] = *entry;
  if (!answer.has_shared_offset()) return Finish(id, lane, answer, payload);
  lane.shared_values = SharedValues(connections_.MemoryOf(server), answer.shared_offset(),
                                    lane.parts.front().second.value_bytes);
  return Finish(id, lane, answer, lane.shared_values);
}

absl::Status KeyQueue::PumpIfDue() {
  constexpr size_t kBytesWorthAMessage = 1 << 18;
  return unpumped_bytes_ < kBytesWorthAMessage ? status_ : Pump();
}

absl::Status KeyQueue::Pump() {
  unpumped_bytes_ = 0;
  status_.Update(connections_.Check());
  SendWhatMayGo();
  proto::Exchange message;
  for (int server = 0; server < connections_.num_servers(); ++server) {
    while (status_.ok()) {
      const std::optional<Bytes> payload = connections_.Receive(server, message);
      if (!payload) break;
      status_.Update(Take(server, message.keys(), *payload));
      SendWhatMayGo();
    }
  }
  return status_;
}

absl::Status KeyQueue::AwaitCondition(absl::FunctionRef<bool()> done,
                                      absl::FunctionRef<std::string()> what) {
  constexpr absl::Duration kSuspiciousSilence = absl::Milliseconds(500);
  RETURN_IF_ERROR(Pump());
  if (done()) return absl::OkStatus();
  connections_.meter().SetActivity(proto::Heartbeat::WAITING);
  absl::Status status;
  absl::Time report_at = connections_.Now() + kSuspiciousSilence;
  while (status.ok() && !done()) {
    const int64_t before = events_;
    status = connections_.Wait();
    status.Update(Pump());
    if (events_ != before) report_at = connections_.Now() + kSuspiciousSilence;
    if (connections_.Now() < report_at) continue;
    report_at = absl::InfiniteFuture();
    for (int server = 0; server < connections_.num_servers(); ++server) {
      proto::Exchange message;
      proto::KeyMessage::Blocked& blocked = *message.mutable_keys()->mutable_blocked();
      blocked.set_received(received_[server]);
      blocked.set_events(events_);
      blocked.set_waits_for(what());
      connections_.Send(server, message);
    }
  }
  connections_.meter().SetActivity(proto::Heartbeat::COMPUTE);
  return status;
}

absl::Status KeyQueue::Await(Handle handle) {
  return AwaitCondition([&] { return IsDone(handle); }, [&] { return WhatOf(handle); });
}

absl::Status KeyQueue::AwaitAll() {
  return AwaitCondition([&] { return calls_.empty(); }, [&] { return WhatOf(0); });
}

absl::StatusOr<proto::KeyMessage> KeyQueue::AskAll(const proto::KeyMessage& question,
                                                   const std::string& what) {
  // One that was interrupted may still be open.
  RETURN_IF_ERROR(AwaitCondition([&] { return answers_owed_ == 0; },
                                 [] { return std::string("the barrier"); }));
  if (!question.has_declare()) {
    // From here on rounds go on without this worker, so it must have read all that it will.
    is_flushing_ = true;
    const absl::Status flushed = AwaitCondition(
        [&] {
          return unsent_parts_ == 0 &&
                 std::ranges::none_of(calls_, [](const auto& call) { return call.second.reads; });
        },
        [&] { return WhatOf(0); });
    is_flushing_ = false;
    RETURN_IF_ERROR(flushed);
  }
  proto::Exchange message;
  *message.mutable_keys() = question;
  answers_owed_ = connections_.num_servers();
  ++events_;
  connections_.meter().AddSamples(1);  // So that the scheduler sees progress.
  for (int server = 0; server < connections_.num_servers(); ++server)
    connections_.Send(server, message);
  RETURN_IF_ERROR(AwaitCondition([&] { return answers_owed_ == 0; }, [&] { return what; }));
  return last_answer_;
}

}  // namespace lockstep
