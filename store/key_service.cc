#include "store/key_service.h"

#include <algorithm>
#include <ranges>

namespace lockstep {

using proto::KeyMessage;

KeyService::KeyService(const proto::Setup& setup, Segment memory)
    : Service(setup, std::move(memory)),
      max_staleness_(setup.job().max_staleness()),
      workers_(setup.num_workers()) {
  RenewQuorum();
}

absl::StatusOr<std::unique_ptr<Service>> KeyService::Make(const proto::Setup& setup) {
  ASSIGN_OR_RETURN(Segment memory, Segment::MakeUpTo(kKeyArenaBytes, SharesMemory(setup.job())));
  return std::make_unique<KeyService>(setup, std::move(memory));
}

KeyMessage& KeyService::Send(int worker, Bytes payload) {
  SendBatch(worker);
  ++workers_[worker].sent;
  workers_[worker].blocked.reset();
  return *effects.to_workers.emplace_back(worker, proto::Exchange(), std::move(payload))
              .message.mutable_keys();
}

void KeyService::SendBatch(int worker) {
  if (workers_[worker].answers.empty()) return;
  ++workers_[worker].sent;
  ServerEffects::ToWorker& send = effects.to_workers.emplace_back(worker);
  send.payload = workers_[worker].answers.MoveInto(*send.message.mutable_keys());
}

void KeyService::SendBatches() {
  for (const int worker : with_answers_) SendBatch(worker);
  with_answers_.clear();
}

void KeyService::OnControl(const proto::Control& message, const Bytes& /*payload*/,
                           absl::Time /*now*/) {
  if (!message.has_worker_left() || message.worker_left() < 0 ||
      message.worker_left() >= std::ssize(workers_)) {
    ++dropped_messages_;
    return;
  }
  workers_[message.worker_left()].has_left = true;
  Reconsider();
  SendBatches();
}

void KeyService::OnExchange(const Sender& from, const proto::Exchange& message,
                            const Bytes& payload, absl::Time /*now*/) {
  const KeyMessage& body = message.keys();
  if (has_failed_ || from.rank >= std::ssize(workers_)) return;
  Worker& worker = workers_[from.rank];
  worker.blocked.reset();
  worker.optimizer =
      body.has_optimizer() ? std::make_shared<const proto::Optimizer>(body.optimizer()) : nullptr;
  if (body.has_declare()) {
    if (const absl::Status status = Declare(from.rank, body.declare()); !status.ok())
      Fail(status.message());
  } else if (body.has_barrier() || body.has_leave()) {
    (body.has_leave() ? worker.has_left : worker.is_at_barrier) = true;
    if (body.has_leave()) Send(from.rank).set_leave(true);
    Reconsider();
  } else if (body.has_blocked()) {
    if (body.blocked().received() == worker.sent) worker.blocked = body.blocked();
    ReportAnyStall();
  } else if (body.has_batch()) {
    const auto take = [&](const Request& request, const Bytes& values) {
      return has_failed_ || OnPiece(from, request, values);
    };
    if (!PieceBatch::ForEach(body.batch(), payload, take)) ++dropped_messages_;
  } else if (!body.has_piece() || !OnPiece(from, body.piece(), payload)) {
    ++dropped_messages_;
  }
  SendBatches();
}

absl::Status KeyService::Declare(int worker, const KeyMessage::Declare& declaration) {
  const proto::TensorSpec& spec = declaration.tensor();
  ASSIGN_OR_RETURN(const KeyLayout layout, KeyLayout::Make(spec, store_.num_servers()));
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
  for (int piece = 0; is_new && piece < layout.num_pieces(); ++piece) {
    if (layout.ServerOf(piece) != store_.place()) continue;
    Entry* stored = nullptr;
    if (layout.is_table()) {
      ASSIGN_OR_RETURN(stored, store_.AddTable(0, spec, key.seed));
    } else {
      const int64_t size = layout.PieceRange(piece).size();
      stored = store_.AddArray({{0, {0, size}}}, size, /*versions=*/1);
    }
    if (stored == nullptr)
      return Failure("there is no room for the key ", Quoted(spec.name()), "; use more servers");
    key.pieces.try_emplace(piece, stored, Round(quorum_), /*is_set=*/layout.is_table());
  }
  workers_[worker].keys.push_back(&key);
  Send(worker).mutable_declare();
  return absl::OkStatus();
}

bool KeyService::OnPiece(const Sender& from, const Request& request, const Bytes& payload) {
  const std::vector<Key*>& keys = workers_[from.rank].keys;
  if (request.key() < 0 || request.key() >= std::ssize(keys) || request.array() < 0 ||
      request.array() >= Entry::kArrays || !keys[request.key()]->pieces.contains(request.piece()))
    return false;
  Key& key = *keys[request.key()];
  Piece& piece = key.pieces.at(request.piece());
  const std::optional<int64_t> count = piece.entry->CountValues(request.rows());
  if (!count) return false;
  if (request.action() == Request::PUSH || request.action() == Request::SET) {
    const Bytes values = from.ValuesOf(request, payload, *count);
    if (std::ssize(values.floats()) != *count) return false;
    return request.action() == Request::SET ? Set(from.rank, piece, request, values)
                                            : Push(from.rank, key, request, values);
  }
  if (request.action() == Request::AWAIT_SET && !piece.is_set) {
    piece.awaiting_set[from.rank] = request;
  } else {
    Answer(from.rank, piece, request);
  }
  return true;
}

bool KeyService::Set(int worker, Piece& piece, const Request& request, const Bytes& values) {
  if (request.updates() < 0 || request.updates() > int64_t{1} << 60) return false;
  if (!std::exchange(piece.is_set, true) || !request.init()) {
    piece.entry->parts[0].updates = request.updates();
    piece.entry->Write(request.rows(), request.array(), values.floats());
  }
  Answer(worker, piece, request);
  for (const auto& [rank, waiting] : std::exchange(piece.awaiting_set, {}))
    Answer(rank, piece, waiting);
  return true;
}

bool KeyService::Push(int worker, Key& key, const Request& request, const Bytes& values) {
  constexpr size_t kMostPartsOfAPush = 1 << 16;
  Round::Contribution contribution = {.node = {worker, 0}, .worker = worker};
  if (key.layout.is_table()) {
    std::vector<Round::Rows>& rows = workers_[worker].unclaimed_rows[request.key()];
    if (rows.size() == kMostPartsOfAPush) return false;
    rows.push_back({0, {request.rows().begin(), request.rows().end()}, values});
    if (request.more()) return true;
    contribution.rows = std::exchange(rows, {});
  } else {
    contribution.values = values;
  }
  Piece& piece = key.pieces.at(request.piece());
  if (!piece.pushes.try_emplace(worker, request, workers_[worker].optimizer).second) return false;
  if (store_.is_asynchronous()) ++piece.counts[worker];
  piece.round.Add(std::move(contribution));
  Advance(key, piece);
  return true;
}

void KeyService::Advance(const Key& key, Piece& piece) {
  if (piece.round.is_complete()) Update(key, piece);
  if (has_failed_ || piece.pushes.empty() || !piece.round.held().empty()) return;
  int64_t slowest = INT64_MAX;
  for (int rank = 0; store_.is_asynchronous() && rank < std::ssize(workers_); ++rank) {
    if (workers_[rank].takes_part()) slowest = std::min(slowest, piece.counts[rank]);
  }
  std::erase_if(piece.pushes, [&](const auto& push) {
    const int64_t lead = store_.is_asynchronous() ? piece.counts[push.first] - slowest : 0;
    if (lead > max_staleness_) return false;
    most_staleness_ = std::max(most_staleness_, lead);
    Answer(push.first, piece, push.second.request);
    return true;
  });
}

void KeyService::Update(const Key& key, Piece& piece) {
  const Round round = std::exchange(piece.round, Round(quorum_));
  Policy policy;
  for (const int worker : std::views::keys(round.held()) | std::views::reverse) {
    if (const OpenPush& push = piece.pushes.at(worker); push.optimizer)
      policy = {Policy::kOptimize, push.optimizer.get()};
  }
  const auto fault = piece.entry->Update(round, {&policy, 1}, /*uses_kept_sum=*/false);
  if (!fault || policy.kind == Policy::kSum) return;
  Fail(absl::StrCat(
      "in update ", piece.entry->parts[0].updates, " of the key ", Quoted(key.layout.spec().name()),
      fault->worker
          ? absl::StrCat(", worker ", *fault->worker, " pushed a value that is not finite")
          : ", a value overflowed"));
}

void KeyService::Answer(int worker, Piece& piece, const Request& request) {
  Request answer;
  answer.set_key(request.key());
  answer.set_piece(request.piece());
  answer.set_updates(piece.entry->parts[0].updates);
  answer.set_moments(piece.entry->num_moments);
  Bytes payload;
  if (request.wants_values())
    payload = store_.Deliver(piece.entry->Read(request.rows(), request.array(), /*previous=*/false),
                             request.shared(), answer);
  const size_t value_bytes = piece.entry->CountValues({}).value_or(0) * sizeof(float);
  if (!PieceBatch::Suits(value_bytes, request.shared(), payload)) {
    *Send(worker, std::move(payload)).mutable_piece() = std::move(answer);
    return;
  }
  PieceBatch& batch = workers_[worker].answers;
  if (batch.empty()) with_answers_.push_back(worker);
  batch.Add(answer, value_bytes, payload);
  workers_[worker].blocked.reset();
  if (batch.is_full()) SendBatch(worker);
}

// An asynchronous round waits for nobody, so each push is a round of its own.
void KeyService::RenewQuorum() {
  Quorum quorum;
  for (const Worker& worker : workers_)
    quorum.AddLeaf(worker.takes_part() && !store_.is_asynchronous());
  quorum_ = std::make_shared<const Quorum>(std::move(quorum));
  for (Key& key : std::views::values(keys_)) {
    for (Piece& piece : std::views::values(key.pieces)) {
      piece.round.SetQuorum(quorum_);
      Advance(key, piece);
    }
  }
}

void KeyService::Reconsider() {
  RenewQuorum();
  if (std::ranges::none_of(workers_, &Worker::takes_part)) {  // The barrier opens.
    for (Key& key : std::views::values(keys_)) {
      for (Piece& piece : std::views::values(key.pieces)) piece.counts.clear();
    }
    const auto lowest =
        static_cast<int>(std::ranges::find(workers_, false, &Worker::has_left) - workers_.begin());
    for (int rank = 0; rank < std::ssize(workers_); ++rank) {
      if (std::exchange(workers_[rank].is_at_barrier, false)) Send(rank).set_barrier(lowest);
    }
    RenewQuorum();
  }
  ReportAnyStall();
}

void KeyService::ReportAnyStall() {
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

proto::Heartbeat KeyService::Progress() {
  proto::Heartbeat progress;
  progress.set_activity(proto::Heartbeat::WAITING);
  if (store_.is_asynchronous()) progress.set_most_staleness(static_cast<int>(most_staleness_));
  progress.set_dropped_messages(dropped_messages_);
  return progress;
}

}  // namespace lockstep
