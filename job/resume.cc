#include "job/resume.h"

#include <set>

#include "base/text.h"
#include "job/checks.h"
#include "job/fields.h"
#include "job/job.h"

namespace lockstep {
namespace {

// Data and models may move, since their content is compared once the workers have opened them.
bool MayChange(std::string_view flag) {
  static const std::set<std::string_view> kFlags = {
      "beta1",          "beta2",     "clip_gradient", "clip_norm",   "data_train",
      "data_train_idx", "data_val",  "data_val_idx",  "device",      "dtype",
      "epsilon",        "fast_math", "gc_threshold",  "gc_type",     "label_train",
      "label_val",      "lr",        "lr_factor",     "lr_schedule", "lr_step_epochs",
      "max_staleness",  "model",     "mom",           "num_epochs",  "num_examples",
      "patience",       "threads",   "warmup_epochs", "wd"};
  return kFlags.contains(flag) || !ShapesWeights(flag);
}

absl::Status Differs(std::string_view what, std::string_view now, std::string_view before) {
  return BadInput("cannot resume: ", what, " is ", now.empty() ? "empty" : now,
                  ", but the checkpoint's is ", before.empty() ? "empty" : before);
}

}  // namespace

absl::StatusOr<ResumedJob> ResumeJob(const proto::Job& stored, const proto::Job& given,
                                     int num_workers) {
  ResumedJob resumed = {stored};
  proto::Job& job = resumed.job;

  for (const std::string& flag : JobFlagNames()) {
    const bool is_given = WasGiven(given, flag) || (flag == "model" && WasGiven(given, "network"));
    const std::string now = FieldText(given, flag);
    const std::string before = FieldText(stored, flag);
    const bool means_default = now == "0" && (flag == "slices" || flag == "threads");
    if (is_given && flag == "data_nthreads" && !WasGiven(job, flag)) job.add_given(flag);
    if (!is_given || now == before || means_default || flag == "batch_size") continue;
    if (!MayChange(flag))
      return Differs(flag == "global_batch_size" ? "the global batch" : "--" + flag, now, before);
    RETURN_IF_ERROR(SetField(flag, now, job));
    if (!WasGiven(job, flag)) job.add_given(flag);
    if (ShapesWeights(flag))
      resumed.changes.push_back(absl::StrCat("--", flag, " is ", now, ", was ", before));
  }
  if (given.device() == "cpu") {  // What only the checkpoint asks of GPUs stays behind with them.
    if (!WasGiven(given, "gpus")) job.clear_gpus();
    if (!WasGiven(given, "fast_math")) job.set_fast_math(false);
    if (!WasGiven(given, "dtype") && job.dtype() == "tf32") job.set_dtype("float32");
  }
  const int64_t global = int64_t{given.batch_size()} * num_workers;
  if (WasGiven(given, "batch_size") && global != stored.global_batch_size()) {
    if (WasGiven(stored, "global_batch_size") || given.batch_size() != stored.batch_size())
      return Differs("the global batch", absl::StrCat(global),
                     absl::StrCat(stored.global_batch_size()));
    resumed.changes.push_back(absl::StrCat("the global batch stays ", stored.global_batch_size(),
                                           " with ", Count(num_workers, "worker")));
  }
  if (IsSharded(job.data_train()) != IsSharded(stored.data_train()) ||
      IsSharded(job.data_val()) != IsSharded(stored.data_val()))
    return BadInput("cannot resume: the data's paths must have {rank} where the checkpoint's have");
  ImplyKeepBest(job);
  RETURN_IF_ERROR(CheckJob(job));
  return resumed;
}

}  // namespace lockstep
