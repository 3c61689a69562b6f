#include "scheduler/passes.h"

#include <algorithm>

#include "kvstore/plan.h"

namespace lockstep {
namespace {

using proto::PassRequest;

std::string Doing(const PassRequest& request) {
  if (request.kind() == PassRequest::END_EPOCH) return "ends the epoch";
  return absl::StrCat(request.kind() == PassRequest::TRAIN ? "trains on " : "validates on ",
                      request.has_samples() ? Count(request.samples(), "sample") : "an iterable",
                      request.shuffle() ? ", shuffled" : "");
}

}  // namespace

void Passes::MoveTo(const proto::Course& course, int64_t step, uint32_t generation) {
  course_ = course;
  position_.set_generation(generation);
  position_.set_epoch(course.epoch());
  position_.set_pass(course.pass());
  position_.set_step(step);
  for (Member& worker : roster_.workers()) worker.request.reset();
}

void Passes::SetMetrics(const proto::Tallies& tallies) {
  position_.clear_metrics();
  for (const auto& [prefix, tally] :
       {std::pair("train_", &tallies.epoch()), {"val_", &tallies.validation()}}) {
    for (const proto::Metric& metric : tally->metrics())
      (*position_.add_metrics() = metric).set_name(absl::StrCat(prefix, metric.name()));
  }
}

void Passes::Announce(uint32_t setup_generation, bool is_under_way, SchedulerEffects& effects) {
  if (survey_.is_native()) return;
  for (Member& worker : roster_.workers()) {
    if (!worker.IsSetUp(setup_generation) ||
        std::exchange(worker.position_sent, position_.generation()) == position_.generation())
      continue;
    proto::Position& position = *effects.Send(worker.peer).mutable_position() = position_;
    if (is_under_way) position.clear_step();
  }
}

bool Passes::TakeRequest(Member& worker, const PassRequest& request) const {
  if (request.generation() != position_.generation() || request.samples() < 0 ||
      !PassRequest::Kind_IsValid(request.kind()))
    return false;
  worker.request = request;
  return true;
}

Passes::Next Passes::ChooseByFlags() const {
  if (course_.epoch() >= job_.num_epochs()) return EndOfJob();
  proto::Plan training = TrainingPlan(job_, 1, survey_.train_shards, course_.epoch());
  if (course_.pass() == 0) return training;
  if (course_.pass() == 1 && !survey_.val_shards.empty())
    return ValidationPlan(training, survey_.val_shards);
  return EndOfEpoch();
}

proto::Plan Passes::PlanOf(const PassRequest& request) const {
  proto::Job job = job_;
  job.set_shuffle(request.shuffle());
  job.set_uneven(proto::Job::balance);
  proto::Plan plan = request.has_samples() ? TrainingPlan(job, 1, {request.samples()}, 0)
                                           : StreamedPlan(roster_.first_workers());
  plan.set_epoch(course_.epoch());
  plan.set_first_step(course_.first_step());
  plan.set_validation(request.kind() == PassRequest::VALIDATE);
  // An epoch may have several passes, and each has its own order.
  if (plan.has_shuffle_seed())
    plan.set_shuffle_seed(plan.shuffle_seed() + (static_cast<uint64_t>(course_.pass()) << 40));
  return plan;
}

absl::StatusOr<Passes::Next> Passes::Choose(uint32_t setup_generation) {
  if (survey_.is_native()) return ChooseByFlags();
  const std::deque<Member>& workers = roster_.workers();
  if (std::ranges::none_of(workers, &Member::is_live)) {
    if (std::ranges::count(workers, Member::State::kLeft, &Member::state) == 0)
      return Failure("no worker is left");
    return EndOfJob();
  }
  const auto is_thinking = [&](const Member& worker) {
    return worker.IsSetUp(setup_generation) && !HasAsked(worker);
  };
  if (std::ranges::none_of(workers, [&](const Member& worker) { return HasAsked(worker); }) ||
      std::ranges::any_of(workers, is_thinking))
    return Wait();
  const auto first =
      std::ranges::find_if(workers, [&](const Member& worker) { return CanWork(worker); });
  if (first == workers.end()) return EmptyPass();
  chosen_ = *first->request;
  chooser_ = first->Description();
  for (const Member& worker : workers) RETURN_IF_ERROR(CheckAgrees(worker));
  if (chosen_.has_num_epochs()) job_.set_num_epochs(chosen_.num_epochs());
  if (chosen_.kind() == PassRequest::END_EPOCH) return EndOfEpoch();
  if (chosen_.has_samples() && chosen_.samples() == 0) return EmptyPass();
  if (chosen_.kind() == PassRequest::TRAIN) {
    if (position_.step() > course_.first_step() && chosen_.samples() != course_.train_samples())
      return BadInput("cannot resume: the training data has ", chosen_.samples(),
                      " samples, but the checkpoint's had ", course_.train_samples());
    course_.set_train_samples(chosen_.samples());
  }
  proto::Plan plan = PlanOf(chosen_);
  RETURN_IF_ERROR(CheckPlan(plan));
  return plan;
}

bool Passes::CanWork(const Member& worker) const {
  return survey_.is_native() || (HasAsked(worker) && worker.request->kind() != PassRequest::LEAVE);
}

absl::Status Passes::CheckAgrees(const Member& worker) const {
  if (!worker.is_present() || !CanWork(worker) || Doing(*worker.request) == Doing(chosen_))
    return absl::OkStatus();
  return BadInput("the workers' scripts part ways in epoch ", course_.epoch(), ": ", chooser_, " ",
                  Doing(chosen_), ", and ", worker.Description(), " ", Doing(*worker.request),
                  "; every worker must run the same loops on the whole data set");
}

bool Passes::IsAbandoned() const {
  const auto has_quit = [&](const Member& worker) {
    return worker.state == Member::State::kLeft ||
           (worker.is_present() && HasAsked(worker) && !CanWork(worker));
  };
  return !survey_.is_native() && std::ranges::any_of(roster_.workers(), has_quit) &&
         std::ranges::all_of(roster_.workers(), [&](const Member& worker) {
           return has_quit(worker) || !worker.is_live();
         });
}

}  // namespace lockstep
