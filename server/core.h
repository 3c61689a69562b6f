#pragma once

#include <deque>
#include <map>
#include <memory>

#include "server/cut.h"
#include "server/service.h"

namespace lockstep {

// Serves a job of plans.
//
// A new plan drops every contribution and pull, and from then on those of older plans are ignored.
// So nothing that a lost worker has sent, or still sends, can change the weights.
class ServerCore : public Service {
 public:
  // `memory` is the read-only view of the store's weights.
  ServerCore(const proto::Setup& setup, Store store, Bytes memory);
  ServerCore(const ServerCore&) = delete;

  void OnControl(const proto::Control& message, const Bytes& payload, absl::Time now,
                 ServerEffects& effects) override;
  void OnExchange(const Sender& from, const proto::Exchange& message, const Bytes& payload,
                  absl::Time now, ServerEffects& effects) override;
  proto::Heartbeat Progress(ServerEffects& effects) override;

 private:
  struct Chunk {
    int64_t version = 0;
    bool is_open = false;  // The plan has steps left for it.
    bool awaits_scale = false;
    std::map<int64_t, Round> rounds;  // By step. Only an asynchronous job has several.
    std::deque<std::pair<int, proto::Exchange>> pulls;  // With their workers.
  };

  bool AcceptPlan(const proto::Plan& plan, absl::Time now, ServerEffects& effects);
  bool ApplyScale(const proto::ClipScale& clip, absl::Time now, ServerEffects& effects);
  proto::Versions Versions(uint32_t generation) const;

  bool OnPush(const Sender& from, const proto::Exchange::Push& push, const Bytes& payload,
              absl::Time now, ServerEffects& effects);
  bool OnRowGradients(int worker, const proto::Exchange::Rows& rows, const Bytes& payload);
  bool OnPull(int worker, const proto::Exchange& message, ServerEffects& effects);
  std::shared_ptr<const StepFacts> FactsOf(int64_t step);

  // Finishes the chunk's rounds for as long as they are complete and nothing holds them.
  void Advance(int id, absl::Time now, ServerEffects& effects);
  void SumForClipping(int id, ServerEffects& effects);
  void Publish(int id, std::optional<float> scale, absl::Time now, ServerEffects& effects);
  void Close(Chunk& chunk, ServerEffects& effects);
  void Fail(int id, int tensor, ServerEffects& effects);
  // False if the chunk is not yet new enough.
  bool Answer(int id, int worker, const proto::Exchange& pull, ServerEffects& effects);
  void SendCopies(ServerEffects& effects);
  // Reports of steps are held back so that fast steps do not each wake the scheduler.
  void FlushReports(ServerEffects& effects);

  const proto::Job job_;
  const int staleness_;
  const Bytes memory_;
  Store store_;
  const Layout& layout_;
  CutKeeper cuts_;
  std::map<int, Chunk> chunks_;
  proto::Plan plan_;
  std::map<int64_t, std::shared_ptr<const StepFacts>> facts_;  // Of the latest steps.
  std::map<int, std::vector<RowGradients>> unclaimed_rows_;    // By worker.
  int open_chunks_ = 0;
  size_t awaiting_scale_ = 0;
  std::map<int, double> squared_norms_;
  bool failed_ = false;

  proto::StepReports reports_;
  absl::Time last_step_time_;
  int64_t dropped_messages_ = 0;
};

}  // namespace lockstep
