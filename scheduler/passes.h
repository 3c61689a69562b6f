#pragma once

#include <optional>
#include <variant>

#include "scheduler/effects.h"
#include "scheduler/roster.h"
#include "scheduler/survey.h"

namespace lockstep {

// What comes next in a job. For native workers the flags say. Users' programs are told the job's
// position, and each asks for what its script does there.
class Passes {
 public:
  struct Wait {};
  struct EmptyPass {};
  struct EndOfEpoch {};
  struct EndOfJob {};
  // A plan has no generation yet, and its slices are not dealt out.
  using Next = std::variant<Wait, proto::Plan, EmptyPass, EndOfEpoch, EndOfJob>;

  // All three must outlive it. A program's number of epochs goes into `job`.
  Passes(proto::Job& job, const Survey& survey, Roster& roster)
      : job_(job), survey_(survey), roster_(roster) {}

  const proto::Course& course() const { return course_; }
  // Each move needs a new generation.
  void MoveTo(const proto::Course& course, int64_t step, uint32_t generation);

  // Programs learn them with the position.
  void SetMetrics(const proto::Tallies& tallies);

  // Tells the programs that are set up and do not know yet. While a pass `is_under_way` they get no
  // step, since the weights move.
  void Announce(uint32_t setup_generation, bool is_under_way, SchedulerEffects& effects);
  // False for a request of an earlier position.
  bool TakeRequest(Member& worker, const proto::PassRequest& request) const;
  absl::StatusOr<Next> Choose(uint32_t setup_generation);

  // Whether a worker that is set up can have slices of the chosen pass.
  bool CanWork(const Member& worker) const;
  // Fails if `worker` has asked for something other than the chosen pass.
  absl::Status CheckAgrees(const Member& worker) const;
  // Every program has broken out of the pass or has ended.
  bool IsAbandoned() const;

 private:
  Next ChooseByFlags() const;
  proto::Plan PlanOf(const proto::PassRequest& request) const;
  bool HasAsked(const Member& worker) const {
    return worker.request && worker.request->generation() == position_.generation();
  }

  proto::Job& job_;
  const Survey& survey_;
  Roster& roster_;
  proto::Course course_;
  proto::Position position_;
  proto::PassRequest chosen_;
  std::string chooser_;
};

}  // namespace lockstep
