#pragma once

#include <optional>
#include <set>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "kvstore/layout.h"
#include "scheduler/effects.h"
#include "scheduler/roster.h"
#include "scheduler/transfer.h"

namespace lockstep {

// The servers' answers to one question.
class Answers {
 public:
  Answers() = default;
  Answers(const std::vector<Member*>& servers, uint32_t generation);

  // False for an answer that is not owed.
  bool Take(const Member& server, const proto::Versions& versions);
  bool complete() const { return owed_.empty(); }
  int64_t oldest() const { return oldest_; }
  int64_t newest() const { return newest_; }

 private:
  uint32_t generation_ = 0;
  std::set<int> owed_;
  int64_t oldest_ = INT64_MAX;
  int64_t newest_ = 0;
};

// The servers that hold the model, from their Setup until one of them is lost.
class ServerGroup {
 public:
  // Sends `setup` to `servers`, and goes on to load them from `source`. `layout` must outlive it.
  ServerGroup(proto::Setup setup, std::vector<Member*> servers, const Layout& layout,
              Checkpoint source, SchedulerEffects& effects);

  const proto::Setup& setup() const { return setup_; }
  const std::vector<Member*>& servers() const { return servers_; }
  bool Has(const Member& server) const { return std::ranges::count(servers_, &server) > 0; }
  bool is_set_up() const;
  bool is_loaded() const { return window_.done(); }

  void Load(SchedulerEffects& effects);
  bool OnLoaded(int block) { return window_.Finish(block); }

  const Member& ServerOf(int block) const {
    return *servers_[layout_.ServerOfBlock(block, static_cast<int>(servers_.size()))];
  }
  void SendToAll(const proto::Control& message, SchedulerEffects& effects) const;

 private:
  proto::Setup setup_;
  std::vector<Member*> servers_;
  const Layout& layout_;
  Checkpoint source_;
  BlockWindow window_;
};

// Fills in the servers' addresses, and sends `setup` to each with its place.
void SetUpServers(const std::vector<Member*>& servers, proto::Setup& setup,
                  SchedulerEffects& effects);

}  // namespace lockstep
