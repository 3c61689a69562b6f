#pragma once

#include <functional>
#include <map>
#include <memory>

#include "scheduler/archive.h"
#include "scheduler/durable_core.h"
#include "tests/simulation/invariants.h"
#include "tests/simulation/network.h"
#include "tests/support/memory_file_system.h"

namespace lockstep {

// What a simulated job leaves in its folder.
struct SimulatedDisk {
  static constexpr const char* kRunFolder = "run";

  SimulatedDisk();
  std::string Model();  // The bytes of the final weights' file, if there is one.
  std::string Best();

  MemoryFileSystem files;
  std::vector<Figures> epochs;
};

// The scheduler's program in a simulation, and those that take over from it.
class SchedulerProcess : private Journal {
 public:
  // All of these must outlive it.
  struct Host {
    SimulatedNetwork& network;
    SimulatedDisk& disk;
    Invariants& invariants;
    std::string& log;
    bool has_slow_disk = false;
    bool keeps_journal = false;
  };

  SchedulerProcess(const Host& host, std::unique_ptr<DurableCore> core);

  const DurableCore& core() const { return *core_; }
  bool CanExit() const { return !process_->is_dead && core_->CanExit(host_.network.now()); }

  // Returns the caller's end.
  SimulatedNetwork::End* Connect(SimulatedNetwork::Process* caller, const std::string& peer);
  // The same for the cargo port. Nothing answers at that of a scheduler that has died.
  SimulatedNetwork::End* ConnectCargo(SimulatedNetwork::Process* caller, const std::string& peer,
                                      const proto::CargoPort& where);
  void On(DurableCore::Event event);
  void OnStranger(const std::string& peer, const SimulatedNetwork::Message& message);

  // It dies within one of its next few events, and another takes over after `pause`.
  void Kill(absl::Duration pause);
  void StallDisk(absl::Duration time) { disk_process_->paused_until = host_.network.now() + time; }
  // Does some first part of the disk's work, perhaps up to the middle of a commit.
  void AbandonDiskWork(int file_calls);

 private:
  absl::Status Replace(std::span<const std::string_view> parts) override;
  absl::Status Append(std::span<const std::string_view> parts) override;

  void Begin();
  void Tick();
  void CarryOut(DurableCore::Effects effects);
  void SendCargo(const std::string& peer);
  void BeginDiskWork();
  void Die(DurableCore::Effects effects);
  void TakeOver();

  const Host host_;
  SimulatedNetwork::Process* process_ = nullptr;
  SimulatedNetwork::Process* disk_process_ = nullptr;
  std::unique_ptr<DurableCore> core_;
  std::optional<Archive> archive_;
  std::deque<SchedulerEffects::DiskWork> disk_work_;
  std::map<std::string, SimulatedNetwork::End*> callers_;
  std::map<std::string, SimulatedNetwork::End*> cargo_ends_;
  std::map<std::string, std::vector<DurableCore::Cargo>> waiting_cargo_;
  std::map<std::string, uint64_t> strangers_;  // The messages that each has sent.

  std::string journal_;
  std::optional<int64_t> events_to_live_;
  absl::Duration pause_;
  bool misses_journal_ = false;  // It dies before its last event is written.
  LogCount shown_;
  std::vector<SchedulerEffects::Line> lost_lines_;
};

}  // namespace lockstep
