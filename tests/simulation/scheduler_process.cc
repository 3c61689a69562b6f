#include "tests/simulation/scheduler_process.h"

#include "protocol/cargo.h"

namespace lockstep {
namespace {

using proto::Control;
using Message = SimulatedNetwork::Message;

Envelope EnvelopeOf(const Message& message) {
  Control control = std::get<Control>(message.header);
  if (!control.has_protocol_version()) control.set_protocol_version(kProtocolVersion);
  return {control.SerializeAsString(), message.payload};
}

}  // namespace

SimulatedDisk::SimulatedDisk() {
  files.MakeFolders(kRunFolder).IgnoreError();
  files.Sync("").IgnoreError();
}

std::string SimulatedDisk::Model() {
  return std::string(files.Map(ModelPath(kRunFolder)).value_or(Bytes()).view());
}

std::string SimulatedDisk::Best() {
  return std::string(files.Map(BestPath(kRunFolder)).value_or(Bytes()).view());
}

SchedulerProcess::SchedulerProcess(const Host& host, std::unique_ptr<DurableCore> core)
    : host_(host), core_(std::move(core)) {
  Begin();
  Tick();
}

void SchedulerProcess::Begin() {
  process_ = host_.network.NewProcess();
  disk_process_ = host_.network.NewProcess();
  cargo_ends_.clear();
  waiting_cargo_.clear();
  archive_.emplace(host_.disk.files, SimulatedDisk::kRunFolder);
  if (host_.keeps_journal) core_->KeepIn(*this, host_.network.Chance(0.7) ? 0 : 1 << 20);
}

absl::Status SchedulerProcess::Replace(std::span<const std::string_view> parts) {
  if (!misses_journal_) journal_.clear();
  return Append(parts);
}

absl::Status SchedulerProcess::Append(std::span<const std::string_view> parts) {
  for (const std::string_view part : parts) journal_ += misses_journal_ ? "" : part;
  return absl::OkStatus();
}

SimulatedNetwork::End* SchedulerProcess::Connect(SimulatedNetwork::Process* caller,
                                                 const std::string& peer) {
  SimulatedNetwork::End* end = callers_[peer] = host_.network.Connect(caller, process_);
  end->other->frame_handler = [this, peer](Stamp stamp, const auto& message) {
    On(Frame{peer, stamp, message ? EnvelopeOf(*message) : Envelope()});
  };
  return end;
}

SimulatedNetwork::End* SchedulerProcess::ConnectCargo(SimulatedNetwork::Process* caller,
                                                      const std::string& peer,
                                                      const proto::CargoPort& where) {
  SimulatedNetwork& network = host_.network;
  const bool is_current = where.name() == CargoName(core_->core().takeovers(), peer);
  SimulatedNetwork::End* end = network.Connect(caller, process_);
  end->other->handler = [this, peer, is_current](const Message& message) {
    if (is_current)
      On(DurableCore::Cargo{peer, std::get<Control>(message.header), message.payload});
  };
  network.After(network.Delay(absl::Milliseconds(100)), process_, [=, this] {
    if (!is_current) return;
    cargo_ends_[peer] = end->other;
    SendCargo(peer);
  });
  return end;
}

void SchedulerProcess::SendCargo(const std::string& peer) {
  if (!cargo_ends_.contains(peer)) return;
  for (DurableCore::Cargo& cargo : std::exchange(waiting_cargo_[peer], {}))
    host_.network.Send(cargo_ends_[peer], {std::move(cargo.control), cargo.payload});
}

void SchedulerProcess::OnStranger(const std::string& peer, const Message& message) {
  On(Frame{peer, {++strangers_[peer]}, EnvelopeOf(message)});
}

void SchedulerProcess::Tick() {
  if (host_.keeps_journal && core_->has_unwritten() && host_.network.Chance(0.5))
    On(DurableCore::Written());
  On(DurableCore::Tick());
  host_.network.After(absl::Milliseconds(250), process_, [this] { Tick(); });
}

void SchedulerProcess::On(DurableCore::Event event) {
  if (process_->is_dead) return;
  const bool dies = events_to_live_ && (*events_to_live_)-- == 0;
  misses_journal_ = dies && host_.network.Chance(0.3);
  core_->On(std::move(event), host_.network.now(), host_.network.now());
  if (dies) {
    Die(core_->TakeEffects());
  } else {
    CarryOut(core_->TakeEffects());
  }
}

void SchedulerProcess::CarryOut(DurableCore::Effects effects) {
  host_.invariants.OnSchedulerEffects(effects);
  for (const auto& line : effects.lines) {
    absl::StrAppend(&host_.log, absl::FormatDuration(line.time - absl::Time()), " ", line.text,
                    "\n");
    shown_.Add("00:00:00 " + line.text);
  }
  std::vector<Figures>& epochs = host_.disk.epochs;
  if (effects.resumes_at_epoch)
    epochs.resize(std::min<size_t>(epochs.size(), *effects.resumes_at_epoch));
  epochs.insert(epochs.end(), effects.epochs.begin(), effects.epochs.end());
  for (const SchedulerEffects::DiskWork& work : effects.disk) {
    disk_work_.push_back(work);
    if (disk_work_.size() == 1) BeginDiskWork();
  }
  host_.invariants.Require(disk_work_.size() <= 48, "work for a slow disk does not pile up");
  for (const DurableCore::Cargo& cargo : effects.cargo) {
    waiting_cargo_[cargo.peer].push_back(cargo);
    SendCargo(cargo.peer);
  }
  for (const auto& [peer, stamp, body] : effects.frames) {
    Control message;
    message.ParseFromString(body.header);
    host_.invariants.Require(body.payload.empty() && !IsCargo(message),
                             "no tensor shares the connection that keeps the job alive");
    if (callers_.contains(peer)) {
      host_.network.SendFrame(callers_[peer]->other, stamp,
                              std::make_shared<const Message>(std::move(message), body.payload));
    } else if (message.has_stop()) {
      absl::StrAppend(&host_.log, "(to ", peer, ": ", message.stop().reason(), ")\n");
    }
  }
}

void SchedulerProcess::BeginDiskWork() {
  SimulatedNetwork& network = host_.network;
  const bool syncs = std::holds_alternative<SchedulerEffects::Commit>(disk_work_.front()) ||
                     std::holds_alternative<SchedulerEffects::Open>(disk_work_.front());
  const absl::Duration time = syncs                 ? network.Delay(absl::Seconds(1))
                              : host_.has_slow_disk ? network.Delay(absl::Milliseconds(100))
                                                    : absl::ZeroDuration();
  network.After(time, disk_process_, [this] {
    DiskResult result = archive_->Do(disk_work_.front());
    disk_work_.pop_front();
    if (!disk_work_.empty()) BeginDiskWork();
    On(std::move(result));
  });
}

void SchedulerProcess::AbandonDiskWork(int file_calls) {
  MemoryFileSystem& files = host_.disk.files;
  const std::function<bool()> usual = std::exchange(files.fails, [&] { return file_calls-- <= 0; });
  // A search whose reads fail would take whole checkpoints for damaged ones.
  for (const SchedulerEffects::DiskWork& work : std::exchange(disk_work_, {})) {
    if (!std::holds_alternative<SchedulerEffects::Open>(work)) archive_->Do(work);
  }
  files.fails = usual;
}

void SchedulerProcess::Kill(absl::Duration pause) {
  if (process_->is_dead || events_to_live_) return;
  events_to_live_ = host_.network.Below(20);
  pause_ = pause;
}

void SchedulerProcess::Die(DurableCore::Effects effects) {
  SimulatedNetwork& network = host_.network;
  if (std::exchange(misses_journal_, false)) effects = {};
  const auto shown = effects.lines.begin() + network.Below(std::ssize(effects.lines) + 1);
  lost_lines_.assign(shown, effects.lines.end());
  effects.lines.erase(shown, effects.lines.end());
  effects.frames.resize(network.Below(std::ssize(effects.frames) + 1));
  effects.cargo.resize(network.Below(std::ssize(effects.cargo) + 1));
  if (network.Chance(0.5)) {
    effects.resumes_at_epoch.reset();
    effects.epochs.clear();
    effects.disk.clear();
  }
  CarryOut(std::move(effects));
  AbandonDiskWork(static_cast<int>(network.Below(30)));
  process_->is_dead = disk_process_->is_dead = true;
  events_to_live_.reset();
  absl::StatusOr<std::unique_ptr<DurableCore>> restored = DurableCore::Restore(journal_);
  host_.invariants.Require(restored.ok(),
                           "a scheduler can take over: ", restored.status().message());
  if (!restored.ok()) return;
  core_ = *std::move(restored);
  network.After(pause_, nullptr, [this] { TakeOver(); });
}

void SchedulerProcess::TakeOver() {
  core_->TakeOver("is restarted", shown_, /*cargo_port=*/0, host_.network.now(),
                  host_.network.now());
  Begin();
  DurableCore::Effects effects = core_->TakeEffects();
  const auto is_old = [](const SchedulerEffects::Line& line) {
    return !line.text.starts_with("warning: the scheduler is restarted");
  };
  host_.invariants.Require(
      std::ranges::equal(effects.lines | std::views::take_while(is_old), lost_lines_, {},
                         &SchedulerEffects::Line::text, &SchedulerEffects::Line::text),
      "a takeover neither loses a line of the log nor repeats one");
  for (const auto& [peer, caller] : callers_) host_.network.Reconnect(caller, process_);
  CarryOut(std::move(effects));
  Tick();
}

}  // namespace lockstep
