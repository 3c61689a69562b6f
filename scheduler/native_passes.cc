#include "scheduler/native_passes.h"

#include "job/fields.h"
#include "job/job.h"
#include "protocol/plan.h"
#include "scheduler/best_epoch.h"
#include "scheduler/opening.h"

namespace lockstep {

NativePasses::NativePasses(Context& context, const Workload& workload)
    : context_(context),
      workload_(workload),
      train_shards_(workload.ShardSizes(context.job, /*of_validation=*/false)),
      val_shards_(workload.ShardSizes(context.job, /*of_validation=*/true)) {}

absl::Status NativePasses::Check() const {
  if (val_shards_.empty() && !context_.job.data_val().empty())
    return BadInput("the validation data ", context_.job.data_val(), " holds no samples");
  if (val_shards_.empty() && context_.job.val_split() > 0)
    return BadInput("--val_split=", NumberText(context_.job.val_split()),
                    " holds out no sample of so few");
  RETURN_IF_ERROR(CheckDecidingFigure(context_.job, workload_.layout, !val_shards_.empty()));
  return CheckPlan(PlanOf(std::max(0, context_.job.num_epochs() - 1)));
}

proto::Plan NativePasses::PlanOf(int epoch) const {
  return TrainingPlan(context_.job, 1, train_shards_, epoch);
}

void NativePasses::LogOpening() const {
  const proto::Job& job = context_.job;
  LogModel(context_, workload_, absl::StrCat("seed ", job.seed()));
  LogData(context_, PlanOf(0), val_shards_);
  LogFields(context_, workload_);
  LogSteps(context_, PlanOf(0));
  context_.Log("Optimizer: ", FieldText(job, "optimizer"), ", rate ", NumberText(job.lr()),
               job.mom() != 0 ? ", momentum " + NumberText(job.mom()) : "", ", weight decay ",
               NumberText(job.wd()));
  NoteMxnetDefaults(context_);
  context_.Log("Flags that reproduce these weights: ", ShellCommand(ReproducingFlags(job)));
}

std::optional<proto::Plan> NativePasses::PlanAt(const proto::Cursor& cursor) const {
  if (cursor.pass() == 0) return PlanOf(cursor.epoch());
  if (cursor.pass() == 1 && !val_shards_.empty())
    return ValidationPlan(PlanOf(cursor.epoch()), val_shards_);
  return std::nullopt;
}

std::optional<proto::Plan> NativePasses::PlanAfter(const proto::Plan& validation) const {
  if (validation.epoch() + 1 >= context_.job.num_epochs()) return std::nullopt;
  return PlanOf(validation.epoch() + 1);
}

}  // namespace lockstep
