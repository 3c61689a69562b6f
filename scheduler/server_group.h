#pragma once

#include <memory>
#include <set>
#include <vector>

#include "scheduler/block_window.h"
#include "scheduler/incidents.h"
#include "scheduler/workload.h"

namespace lockstep {

// The servers' answers to one question about their versions.
class Answers {
 public:
  Answers() = default;
  Answers(const std::vector<const Member*>& servers, uint32_t generation);

  // False for an answer that is not owed.
  bool Take(const Member& server, const proto::Versions& versions);
  bool complete() const { return owed_.empty(); }
  int64_t oldest() const { return oldest_; }
  int64_t newest() const { return newest_; }
  void Serialize(Snapshot& snapshot) { snapshot(generation_, owed_, oldest_, newest_); }

 private:
  uint32_t generation_ = 0;
  std::set<int> owed_;
  int64_t oldest_ = INT64_MAX;
  int64_t newest_ = 0;
};

// The servers that hold the model. It forms them into a group, loads them from a checkpoint, and
// introduces the workers to them. When one of them is lost, it does all that again.
class ServerGroup {
 public:
  // The references must outlive it. `origin` is what the job starts from. Up to `moments` of the
  // optimizer's arrays are loaded with each tensor.
  ServerGroup(Context& context, const Workload& workload, Checkpoint origin, int moments)
      : context_(context),
        workload_(workload),
        moments_(moments),
        origin_(origin),
        source_(std::move(origin)) {}

  bool is_formed() const { return !servers_.empty(); }
  // The model is loaded, and the workers that were waited for have connected.
  bool is_ready() const { return is_ready_; }
  // It is formed, or has the checkpoint to be formed from.
  bool has_source() const { return is_formed() || source_; }
  bool has_been_ready() const { return has_been_ready_; }
  const std::vector<const Member*>& servers() const { return servers_; }
  // How many of them, from the first, have a share of the model.
  size_t num_with_rounds() const {
    const Layout& layout = workload_.layout;
    return layout.tables().empty() ? std::min<size_t>(servers_.size(), layout.num_chunks())
                                   : servers_.size();
  }
  // Whether `node` has carried out this group's setup.
  bool IsSetUp(const Member& node) const;
  const Member& ServerOf(int block) const;
  void SendToAll(const proto::Control& message) const;

  // Forms the group if it can. It then returns the manifest of the checkpoint that the job is at.
  absl::StatusOr<std::optional<proto::Manifest>> Form(Incidents& incidents);
  // Returns the checkpoint that it will load.
  const Checkpoint& OnOpened(const FoundCheckpoint& found);
  void OnRead(const BytesRead& read);
  bool OnLoaded(int block) { return window_.Finish(block); }
  // Goes on loading a group that is formed, and sends its setup to workers that lack it.
  void Advance();
  // Returns whether the model is lost with `server`, which dissolves the group.
  bool OnGone(const Member& server);
  void Dissolve();

  void RepeatLostWork();
  void Serialize(Snapshot& snapshot) {
    snapshot(origin_, source_, loading_, is_opening_, form_by_, servers_, setup_, window_,
             setups_sent_, is_ready_, has_been_ready_);
  }

 private:
  void SetUpServers();
  void Load(int block);

  Context& context_;
  const Workload& workload_;
  const int moments_;
  // For the disk's thread.
  const std::shared_ptr<const Layout> layout_ = std::make_shared<const Layout>(workload_.layout);
  Checkpoint origin_;
  std::optional<Checkpoint> source_;  // To load from, until that is done.
  std::shared_ptr<const Checkpoint> loading_;
  bool is_opening_ = false;
  absl::Time form_by_ = context_.now;
  std::vector<const Member*> servers_;
  proto::Setup setup_;
  BlockWindow window_;
  PerProcess<uint32_t> setups_sent_;  // To workers: the generation of the latest.
  bool is_ready_ = false;
  bool has_been_ready_ = false;
};

// Completes `setup` for these servers and a new generation, and sends it to each with its place.
void SendSetups(Context& context, const std::vector<const Member*>& servers, proto::Setup& setup);

}  // namespace lockstep
