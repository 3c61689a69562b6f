#include "server/key_store.h"

#include <algorithm>
#include <cmath>
#include <ranges>

#include "kvstore/compression.h"
#include "kvstore/tensor_socket.h"
#include "kvstore/tree.h"
#include "server/optimizer.h"

namespace lockstep {

using proto::KeyMessage;

KeyStore::KeyStore(const proto::Setup& setup, std::span<float> arena, Bytes memory)
    : place_(setup.place()),
      num_servers_(setup.servers_size()),
      is_asynchronous_(setup.job().kv_store() == "dist_async"),
      staleness_(setup.job().max_staleness()),
      free_arena_(arena),
      memory_(std::move(memory)),
      workers_(setup.num_workers()) {}

KeyMessage& KeyStore::Send(int worker, ServerEffects& effects, Bytes payload) {
  ++workers_[worker].sent;
  workers_[worker].blocked.reset();
  return *effects.to_workers.emplace_back(worker, proto::Exchange(), std::move(payload))
              .message.mutable_keys();
}

void KeyStore::Fail(const absl::Status& status, ServerEffects& effects) {
  failed_ = true;
  proto::Outcome& failure = *effects.Tell().mutable_failure();
  failure.set_exit_status(kExitFailed);
  failure.set_reason(status.message());
}

void KeyStore::OnControl(const proto::Control& message, const Bytes& /*payload*/,
                         absl::Time /*now*/, ServerEffects& effects) {
  if (!message.has_worker_left() || message.worker_left() < 0 ||
      message.worker_left() >= std::ssize(workers_)) {
    ++dropped_messages_;
    return;
  }
  workers_[message.worker_left()].has_left = true;
  Reconsider(effects);
}

void KeyStore::OnExchange(const Sender& from, const proto::Exchange& message, const Bytes& payload,
                          absl::Time /*now*/, ServerEffects& effects) {
  const KeyMessage& body = message.keys();
  if (failed_ || from.rank >= std::ssize(workers_)) return;
  Worker& worker = workers_[from.rank];
  worker.blocked.reset();
  if (body.has_declare()) {
    if (const absl::Status status = Declare(from.rank, body.declare(), effects); !status.ok())
      Fail(status, effects);
  } else if (body.has_barrier() || body.has_leave()) {
    (body.has_leave() ? worker.has_left : worker.is_at_barrier) = true;
    if (body.has_leave()) Send(from.rank, effects).set_leave(true);
    Reconsider(effects);
  } else if (body.has_blocked()) {
    if (body.blocked().received() == worker.sent) worker.blocked = body.blocked();
    ReportAnyStall(effects);
  } else if (!body.has_piece() || !OnPiece(from, body.piece(), payload, effects)) {
    ++dropped_messages_;
  }
}

absl::Status KeyStore::Declare(int worker, const KeyMessage::Declare& declaration,
                               ServerEffects& effects) {
  const proto::TensorSpec& spec = declaration.tensor();
  ASSIGN_OR_RETURN(const KeyLayout layout, KeyLayout::Make(spec, num_servers_));
  const auto [entry, is_new] = keys_.try_emplace(spec.name(), layout, declaration.seed(), worker);
  Key& key = entry->second;
  if (key.layout.spec().SerializeAsString() != spec.SerializeAsString() ||
      key.seed != declaration.seed()) {
    const auto text = [](const KeyLayout& of) {
      return (of.is_table() ? "a table of shape " : "the shape ") + ShapeText(of.spec().shape());
    };
    return Failure("the workers disagree on the key ", Quoted(spec.name()), ": worker ",
                   key.declared_by, " gives it ", text(key.layout), " and worker ", worker,
                   " gives it ", text(layout),
                   text(layout) == text(key.layout) ? " with other starting values" : "");
  }
  if (is_new && layout.is_table()) {
    ASSIGN_OR_RETURN(key.table, RowTable::Make(spec, key.seed, place_, num_servers_));
    key.pieces[place_].is_set = true;
  }
  for (int piece = 0; is_new && !layout.is_table() && piece < layout.num_pieces(); ++piece) {
    if (layout.ServerOf(piece) != place_) continue;
    const size_t size = layout.PieceRange(piece).size();
    if (size > free_arena_.size())
      return Failure("there is no room for the key ", Quoted(spec.name()), "; use more servers");
    key.pieces[piece].values = free_arena_.first(size);
    free_arena_ = free_arena_.subspan(size);
  }
  workers_[worker].keys.push_back(&key);
  Send(worker, effects).mutable_declare();
  return absl::OkStatus();
}

bool KeyStore::OnPiece(const Sender& from, const Request& request, const Bytes& payload,
                       ServerEffects& effects) {
  constexpr size_t kMostPartsOfAPush = 1 << 16;
  Worker& worker = workers_[from.rank];
  if (request.key() < 0 || request.key() >= std::ssize(worker.keys) || request.array() < 0 ||
      request.array() > 2)
    return false;
  Key& key = *worker.keys[request.key()];
  if (!key.pieces.contains(request.piece()) || (key.table && !key.table->Owns(request.rows())))
    return false;
  Piece& piece = key.pieces[request.piece()];
  if (request.action() == Request::AWAIT_SET && !piece.is_set) {
    piece.awaiting_set[from.rank] = request;
    return true;
  }
  if (request.action() != Request::PUSH && request.action() != Request::SET) {
    Answer(from.rank, key, piece, request, effects);
    return true;
  }
  const int64_t count =
      key.table ? request.rows_size() * key.table->width() : std::ssize(piece.values);
  const Bytes values =
      request.has_shared_offset()
          ? SharedChunk(from.memory, request.shared_offset(), count * sizeof(float))
          : Decode(request.encoding(), payload, count);
  if (std::ssize(values.floats()) != count) return false;
  if (request.action() == Request::SET) {
    if (!Set(key, piece, request, values)) return false;
    Answer(from.rank, key, piece, request, effects);
    for (const auto& [rank, waiting] : std::exchange(piece.awaiting_set, {}))
      Answer(rank, key, piece, waiting, effects);
    return true;
  }
  Push push = {request, values};
  if (key.table) {
    std::vector<RowGradients>& rows = worker.unclaimed_rows[request.key()];
    if (rows.size() == kMostPartsOfAPush) return false;
    rows.push_back({0, from.rank, {request.rows().begin(), request.rows().end()}, values});
    if (request.more()) return true;
    push.rows = std::exchange(rows, {});
  }
  if (piece.pushes.contains(from.rank)) return false;
  if (is_asynchronous_) {
    Update(key, piece, {{from.rank, std::exchange(push, {request})}}, effects);
    ++piece.counts[from.rank];
  }
  piece.pushes[from.rank] = std::move(push);
  Settle(key, piece, effects);
  return true;
}

bool KeyStore::Set(Key& key, Piece& piece, const Request& request, const Bytes& values) {
  if (request.init() && piece.is_set) return true;
  if (request.updates() < 0 || request.updates() > int64_t{1} << 60) return false;
  piece.is_set = true;
  piece.updates = request.updates();
  piece.num_moments = std::max(piece.num_moments, request.array());
  if (key.table) {
    key.table->Write(request.rows(), request.array(), values.floats());
    for (int moment = 1; request.array() == 0 && moment <= piece.num_moments; ++moment)
      key.table->Write(request.rows(), moment, std::vector<float>(values.floats().size()));
  } else if (request.array() == 0) {
    std::ranges::copy(values.floats(), piece.values.begin());
    piece.moments = {};
  } else {
    piece.moments[request.array() - 1].assign(values.floats().begin(), values.floats().end());
  }
  return true;
}

void KeyStore::Settle(Key& key, Piece& piece, ServerEffects& effects) {
  if (piece.pushes.empty()) return;
  int64_t slowest = INT64_MAX;
  for (int rank = 0; rank < std::ssize(workers_); ++rank) {
    if (!workers_[rank].takes_part()) continue;
    if (!is_asynchronous_ && !piece.pushes.contains(rank)) return;
    if (is_asynchronous_) slowest = std::min(slowest, piece.counts[rank]);
  }
  if (!is_asynchronous_) Update(key, piece, piece.pushes, effects);
  std::erase_if(piece.pushes, [&](const auto& entry) {
    const int64_t lead =
        is_asynchronous_ ? std::max<int64_t>(0, piece.counts[entry.first] - slowest) : 0;
    if (failed_ || (is_asynchronous_ && lead > staleness_)) return false;
    Answer(entry.first, key, piece, entry.second.request, effects, static_cast<int>(lead));
    return true;
  });
}

void KeyStore::Update(Key& key, Piece& piece, const std::map<int, Push>& pushes,
                      ServerEffects& effects) {
  const auto with_optimizer = std::ranges::find_if(
      pushes, [](const auto& entry) { return entry.second.request.has_optimizer(); });
  const bool optimizes = with_optimizer != pushes.end();
  const UpdateRule rule = optimizes
                              ? RuleOf(with_optimizer->second.request.optimizer(), ++piece.updates)
                              : UpdateRule();
  piece.num_moments = std::max(piece.num_moments, MomentsOf(rule));
  Terms terms;
  std::vector<int> ranks;
  std::vector<const RowGradients*> rows;
  for (const auto& [rank, push] : pushes) {
    ranks.push_back(rank);
    terms.values.push_back(push.values.floats().data());
    for (const RowGradients& part : push.rows) rows.push_back(&part);
  }
  terms.adds = AddsAfterEach(ranks);
  for (int moment = 0; moment < MomentsOf(rule); ++moment)
    piece.moments[moment].resize(piece.values.size());
  if (key.table) key.table->Sum(rows);
  const bool is_finite = key.table
                             ? key.table->Apply(rule)
                             : SumAndUpdate(terms, rule,
                                            {piece.values.data(), piece.values.data(),
                                             piece.moments[0].data(), piece.moments[1].data()},
                                            {0, std::ssize(piece.values)});
  if (is_finite || !optimizes) return;
  const auto is_bad = [](const Bytes& values) {
    return !std::ranges::all_of(values.floats(), [](float value) { return std::isfinite(value); });
  };
  const auto culprit = std::ranges::find_if(pushes, [&](const auto& entry) {
    return is_bad(entry.second.values) ||
           std::ranges::any_of(entry.second.rows, is_bad, &RowGradients::values);
  });
  Fail(Failure("in update ", piece.updates, " of the key ", Quoted(key.layout.spec().name()), ", ",
               culprit == pushes.end()
                   ? "a value overflowed"
                   : absl::StrCat("worker ", culprit->first, " pushed a value that is not finite")),
       effects);
}

void KeyStore::Answer(int worker, Key& key, Piece& piece, const Request& request,
                      ServerEffects& effects, int staleness) {
  Request answer;
  answer.set_key(request.key());
  answer.set_piece(request.piece());
  answer.set_updates(piece.updates);
  answer.set_moments(piece.num_moments);
  most_staleness_ = std::max(most_staleness_, staleness);
  Bytes payload;
  if (request.wants_values() && key.table) {
    payload = Bytes::Own(key.table->Read(request.rows(), request.array()));
  } else if (request.wants_values() && request.array() > 0) {
    std::vector<float> moment = piece.moments[request.array() - 1];
    moment.resize(piece.values.size());
    payload = Bytes::Own(std::move(moment));
  } else if (request.wants_values()) {
    const size_t offset = reinterpret_cast<const char*>(piece.values.data()) - memory_.data();
    if (is_asynchronous_) {
      payload = Bytes::Own(std::vector(piece.values.begin(), piece.values.end()));
    } else if (request.shared()) {
      answer.set_shared_offset(offset);
    } else {
      payload = memory_.Part(offset, piece.values.size_bytes());
    }
  }
  *Send(worker, effects, std::move(payload)).mutable_piece() = std::move(answer);
}

void KeyStore::Reconsider(ServerEffects& effects) {
  const bool opens = std::ranges::none_of(workers_, &Worker::takes_part);
  for (Key& key : std::views::values(keys_)) {
    for (Piece& piece : std::views::values(key.pieces)) {
      Settle(key, piece, effects);
      if (opens) piece.counts.clear();
    }
  }
  const auto lowest =
      static_cast<int>(std::ranges::find(workers_, false, &Worker::has_left) - workers_.begin());
  for (int rank = 0; opens && rank < std::ssize(workers_); ++rank) {
    if (std::exchange(workers_[rank].is_at_barrier, false)) Send(rank, effects).set_barrier(lowest);
  }
  ReportAnyStall(effects);
}

void KeyStore::ReportAnyStall(ServerEffects& effects) const {
  proto::Stall stall;
  for (int rank = 0; rank < std::ssize(workers_); ++rank) {
    if (workers_[rank].has_left) continue;
    if (!workers_[rank].blocked) return;
    proto::Stall::Worker& worker = *stall.add_workers();
    worker.set_rank(rank);
    worker.set_events(workers_[rank].blocked->events());
    worker.set_waits_for(workers_[rank].blocked->waits_for());
  }
  if (!stall.workers().empty()) *effects.Tell().mutable_stall() = std::move(stall);
}

proto::Heartbeat KeyStore::Progress(ServerEffects& /*effects*/) {
  proto::Heartbeat progress;
  progress.set_activity(proto::Heartbeat::WAITING);
  if (is_asynchronous_) progress.set_most_staleness(most_staleness_);
  progress.set_dropped_messages(dropped_messages_);
  return progress;
}

}  // namespace lockstep
