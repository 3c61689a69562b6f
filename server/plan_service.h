#pragma once

#include <deque>
#include <map>
#include <memory>

#include "server/cut.h"
#include "store/service.h"

namespace lockstep {

// Serves a job of plans. The leaves of a round are the slices of a step, and it applies the
// optimizer.
//
// A new plan drops every contribution and pull, and from then on those of older plans are ignored.
// So nothing that a lost worker has sent, or still sends, can change the weights.
class PlanService : public Service {
 public:
  PlanService(const proto::Setup& setup, Segment memory);
  static absl::StatusOr<std::unique_ptr<Service>> Make(const proto::Setup& setup);

  void OnControl(const proto::Control& message, const Bytes& payload, absl::Time now) override;
  void OnExchange(const Sender& from, const proto::Exchange& message, const Bytes& payload,
                  absl::Time now) override;
  proto::Heartbeat Progress() override;

 private:
  struct Chunk {
    int64_t version = 0;
    bool is_open = false;  // The plan has steps left for it.
    bool awaits_scale = false;
    std::map<int64_t, Round> rounds;  // By step. Only an asynchronous job has several.
    std::deque<std::pair<int, proto::Exchange>> pulls;  // With their workers.
  };

  bool AcceptPlan(const proto::Plan& plan, absl::Time now);
  bool ApplyScale(const proto::ClipScale& clip, absl::Time now);
  proto::Versions Versions(uint32_t generation) const;

  bool OnPush(const Sender& from, const proto::Exchange::Push& push, const Bytes& payload,
              absl::Time now);
  bool OnPull(int worker, const proto::Exchange& message);
  std::shared_ptr<const Quorum> QuorumOf(int64_t step);

  // Finishes the chunk's rounds for as long as they are complete and nothing holds them.
  void Advance(int id, absl::Time now);
  // Tells workers that a round needs no more pushes, where no new weights go out to tell them.
  void GiveCredit(int id);
  void SumForClipping(int id);
  void Publish(int id, std::optional<float> scale, absl::Time now);
  void Close(Chunk& chunk);
  void FailOn(const Entry::NonFinite& fault, int64_t step);
  // False if the chunk is not yet new enough.
  bool Answer(int id, int worker, const proto::Exchange& pull);
  bool AnswerFrozen(int worker, const proto::Exchange& pull);
  void SendCopies();
  // Reports of steps are held back so that fast steps do not each wake the scheduler.
  void FlushReports();

  const proto::Job job_;
  const int staleness_;
  ModelShare model_;
  const Layout& layout_ = model_.layout();
  CutKeeper cuts_;
  std::map<int, Chunk> chunks_;
  std::map<int, std::pair<int64_t, Bytes>>
      half_pulls_;  // By chunk: the last that was sent, and its version.
  proto::Plan plan_;
  std::map<int64_t, std::shared_ptr<const Quorum>> quorums_;  // Of the latest steps.
  int open_chunks_ = 0;
  size_t awaiting_scale_ = 0;
  std::map<int, double> squared_norms_;

  proto::StepReports reports_;
  absl::Time last_step_time_;
};

}  // namespace lockstep
