#include "scheduler/durable_core.h"

#include "protocol/cargo.h"

namespace lockstep {
namespace {

// Past this many, the oldest lines and scalars that wait to be written die with the process.
constexpr size_t kMostUnwritten = 1 << 14;

int64_t SizeOf(std::span<const std::string_view> parts) {
  int64_t size = 0;
  for (const std::string_view part : parts) size += std::ssize(part);
  return size;
}

template <typename T>
void MoveToEnd(std::vector<T>& from, std::vector<T>& to) {
  std::ranges::move(from, std::back_inserter(to));
}

}  // namespace

DurableCore::DurableCore(Origin origin, proto::Job job, JobFiles files)
    : origin_(std::move(origin)),
      core_(std::move(job), origin_.num_workers, origin_.num_servers, std::move(files),
            origin_.cargo_port, origin_.started_at) {}

void DurableCore::Serialize(Snapshot& snapshot) {
  snapshot(origin_, core_, peers_, messages_sent_, now_, wall_time_, lines_, unwritten_lines_,
           unwritten_cut_, unwritten_epochs_, unwritten_scalars_, has_unwritten_);
}

absl::StatusOr<std::unique_ptr<DurableCore>> DurableCore::Restore(std::string_view journal) {
  auto self = std::make_unique<DurableCore>(Origin(), proto::Job(), JobFiles());
  Snapshot snapshot(journal);
  self->Serialize(snapshot);
  while (!snapshot.has_failed() && !snapshot.is_at_end()) {
    Event event;
    int64_t messages_sent = 0;
    snapshot(self->now_, self->wall_time_, event, messages_sent);
    if (snapshot.has_failed()) break;
    self->Apply(event);
    self->effects_ = {};
    if (self->messages_sent_ != messages_sent)
      return Failure("replaying its journal leads to other decisions");
  }
  if (snapshot.has_failed()) return Failure("its journal is damaged");
  return self;
}

void DurableCore::KeepIn(Journal& journal, size_t least_bytes) {
  journal_ = &journal;
  least_bytes_ = least_bytes;
  WriteSnapshot();
}

void DurableCore::WriteSnapshot() {
  Snapshot snapshot;
  Serialize(snapshot);
  const std::vector<std::string_view> parts = snapshot.parts();
  room_for_events_ = std::max(SizeOf(parts), static_cast<int64_t>(least_bytes_));
  NoteJournalWrite(journal_->Replace(parts));
}

void DurableCore::NoteJournalWrite(const absl::Status& status) {
  is_journal_void_ = !status.ok();
  if (status.ok() || core_.outcome() || std::exchange(has_warned_of_journal_, true)) return;
  core_.Warn(absl::StrCat(status.message(), "; while that lasts, no scheduler can take over"));
  Collect();
}

void DurableCore::TakeOver(std::string_view account, const LogCount& shown, int cargo_port,
                           absl::Time now, absl::Time wall_time) {
  for (const auto& [line, count] : unwritten_lines_) {
    const bool is_problem = line.severity != SchedulerEffects::Severity::kInfo;
    if (is_problem ? count.problems > shown.problems : count.notes > shown.notes)
      effects_.lines.push_back(line);
  }
  effects_.resumes_at_epoch = unwritten_cut_;
  if (!unwritten_cut_ && !unwritten_epochs_.empty())
    effects_.resumes_at_epoch = static_cast<int>(unwritten_epochs_[0][0].second);
  effects_.epochs = unwritten_epochs_;
  effects_.scalars.assign(unwritten_scalars_.begin(), unwritten_scalars_.end());
  wall_time_ = wall_time;
  core_.TakeOver(account, cargo_port, CoreTime(now) - now_);
  Collect();
}

void DurableCore::On(Event event, absl::Time now, absl::Time wall_time) {
  now_ = CoreTime(now);
  wall_time_ = wall_time;
  Apply(event);
  if (journal_ == nullptr) return;
  if (is_journal_void_ ? std::holds_alternative<Tick>(event) : room_for_events_ <= 0) {
    WriteSnapshot();
  } else if (!is_journal_void_) {
    Snapshot record;
    record(now_, wall_time_, event, messages_sent_);
    const std::vector<std::string_view> parts = record.parts();
    room_for_events_ -= SizeOf(parts);
    NoteJournalWrite(journal_->Append(parts));
  }
}

void DurableCore::Apply(const Event& event) {
  if (const auto* frame = std::get_if<Frame>(&event)) {
    OnFrame(*frame);
  } else if (const auto* cargo = std::get_if<Cargo>(&event)) {
    OnCargo(*cargo);
  } else if (const auto* gone = std::get_if<PeerGone>(&event)) {
    core_.OnPeerGone(gone->peer, now_);
  } else if (const auto* result = std::get_if<DiskResult>(&event)) {
    core_.OnDisk(*result, now_);
  } else if (const auto* interruption = std::get_if<proto::Outcome>(&event)) {
    core_.Interrupt(*interruption, now_);
  } else if (const auto* warning = std::get_if<Warning>(&event)) {
    if (!core_.outcome()) core_.Warn(warning->text);
  } else if (std::holds_alternative<Written>(event)) {
    OnWritten();
  } else {
    std::erase_if(peers_, [&](const auto& named) {
      return named.second.dismissed_at.value_or(now_) < now_ - kTimeForTakeover;
    });
    core_.OnTick(now_);
  }
  Collect();
}

Session<Envelope>::Wire DurableCore::WireTo(const std::string& peer) {
  return [this, &peer](Stamp stamp, const Envelope& body) {
    effects_.frames.push_back({peer, stamp, body});
  };
}

void DurableCore::OnFrame(const Frame& frame) {
  if (frame.stamp.received > 0 && !peers_.contains(frame.peer)) return;  // Forgotten, or another's.
  Peer& peer = peers_[frame.peer];
  proto::Control message;
  for (const Envelope& due : peer.session.Take(frame.stamp, frame.body, WireTo(frame.peer))) {
    if (peer.dismissed_at) break;
    if (message.ParseFromString(due.header)) {
      core_.OnMessage(frame.peer, message, {}, now_);
    } else {
      core_.CountDroppedMessage();
    }
    Collect();
  }
}

void DurableCore::OnCargo(const Cargo& cargo) {
  const auto peer = peers_.find(cargo.peer);
  if (peer != peers_.end() && !peer->second.dismissed_at)
    core_.OnMessage(cargo.peer, cargo.control, cargo.payload, now_);
}

void DurableCore::Send(const SchedulerEffects::Message& message) {
  ++messages_sent_;
  const auto peer = peers_.find(message.peer);
  if (peer == peers_.end() || peer->second.dismissed_at) return;
  if (IsCargo(message.control)) {
    effects_.cargo.push_back(message);
    return;
  }
  if (peer->second.session.Send({message.control.SerializeAsString()}, WireTo(message.peer)))
    return;
  if (!core_.outcome())
    core_.Warn("a node takes no more messages, so its connection counts as closed");
  peer->second.dismissed_at = now_;
  core_.OnPeerGone(message.peer, now_);
}

// Carrying out effects can make more of them.
void DurableCore::Collect() {
  do {
    SchedulerEffects effects = core_.TakeEffects();
    for (const SchedulerEffects::Message& message : effects.messages) Send(message);
    for (const std::string& name : effects.dismissed) {
      if (const auto peer = peers_.find(name); peer != peers_.end())
        peer->second.dismissed_at = now_;
    }
    KeepUntilWritten(effects);
    if (effects.resumes_at_epoch) effects_.resumes_at_epoch = effects.resumes_at_epoch;
    MoveToEnd(effects.messages, effects_.messages);
    MoveToEnd(effects.dismissed, effects_.dismissed);
    MoveToEnd(effects.lines, effects_.lines);
    MoveToEnd(effects.epochs, effects_.epochs);
    MoveToEnd(effects.scalars, effects_.scalars);
    MoveToEnd(effects.spans, effects_.spans);
    MoveToEnd(effects.disk, effects_.disk);
  } while (core_.has_news());
}

void DurableCore::KeepUntilWritten(SchedulerEffects& effects) {
  for (SchedulerEffects::Line& line : effects.lines) {
    line.time = wall_time_;
    ++(line.severity == SchedulerEffects::Severity::kInfo ? lines_.notes : lines_.problems);
    unwritten_lines_.push_back({line, lines_});
  }
  if (effects.resumes_at_epoch) unwritten_cut_ = effects.resumes_at_epoch;
  std::ranges::copy(effects.epochs, std::back_inserter(unwritten_epochs_));
  std::ranges::copy(effects.scalars, std::back_inserter(unwritten_scalars_));
  while (unwritten_lines_.size() > kMostUnwritten) unwritten_lines_.pop_front();
  while (unwritten_scalars_.size() > kMostUnwritten) unwritten_scalars_.pop_front();
  has_unwritten_ |= effects.resumes_at_epoch || !effects.lines.empty() || !effects.scalars.empty();
}

void DurableCore::OnWritten() {
  unwritten_lines_.clear();
  unwritten_cut_.reset();
  unwritten_epochs_.clear();
  // A successor's first scalar makes TensorBoard drop the earlier ones of the same step.
  while (!unwritten_scalars_.empty() &&
         unwritten_scalars_.front().step < unwritten_scalars_.back().step)
    unwritten_scalars_.pop_front();
  has_unwritten_ = false;
}

std::vector<std::string> DurableCore::Peers() const {
  std::vector<std::string> names;
  for (const auto& [name, peer] : peers_) {
    if (!peer.dismissed_at) names.push_back(name);
  }
  return names;
}

}  // namespace lockstep
