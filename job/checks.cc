#include "job/checks.h"

#include <algorithm>
#include <array>
#include <set>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "base/text.h"
#include "job/fields.h"
#include "job/job.h"

namespace lockstep {
namespace {

using proto::Job;

struct Limits {
  const char* flag;
  double lowest;
  double highest;
};

constexpr double kYearSeconds = 365 * 86400;
constexpr auto kLimits = std::to_array<Limits>({
    {"num_classes", 0, 1 << 24},
    {"num_examples", 0, 1e12},
    {"dropout", 0, 0.9999},
    {"top_k", 0, 1 << 24},
    {"data_nthreads", 0, kMaxDataThreads},
    {"image_shape", 1, 1 << 16},
    {"resize", 0, 1 << 14},
    {"rgb_mean", -1e30, 1e30},
    {"rgb_std", 1e-30, 1e30},
    {"pad_size", 0, 1 << 12},
    {"min_random_scale", 0.01, 100},
    {"max_random_scale", 0.01, 100},
    {"max_random_aspect_ratio", 0, 0.99},
    {"max_random_rotate_angle", 0, 180},
    {"max_random_shear_ratio", 0, 1},
    {"max_random_h", 0, 180},
    {"max_random_s", 0, 255},
    {"max_random_l", 0, 255},
    {"val_split", 0, 0.99},
    {"patience", 0, 1e6},
    {"window", 0, 1 << 20},
    {"batch_size", 1, 1 << 24},
    {"global_batch_size", 1, 1 << 24},
    {"slices", 0, kMaxSlices},
    {"num_epochs", 0, 1e6},
    {"lr", 0, 1e30},
    {"mom", 0, 1},
    {"wd", 0, 1e30},
    {"beta1", 0, 0.9999999},
    {"beta2", 0, 0.9999999},
    {"epsilon", 1e-30, 1e30},
    {"lr_step_epochs", 0, 1e6},
    {"lr_factor", 0, 1000},
    {"warmup_epochs", 0, 1e6},
    {"clip_gradient", 0, 1e30},
    {"clip_norm", 0, 1e30},
    {"threads", 0, 1024},
    {"gpus", 0, 1024},
    {"node_timeout", 0.5, kYearSeconds},
    {"start_timeout", 0, kYearSeconds},
    {"step_timeout", 0.5, kYearSeconds},
    {"disp_batches", 1, 1e9},
    {"checkpoint_steps", 0, 1e15},
    {"max_restarts", 0, 1e6},
    {"max_staleness", 0, 64},
    {"gc_threshold", 1e-30, 1e30},
});

absl::Status CheckLimits(const Job& job) {
  for (const auto& [flag, lowest, highest] : kLimits) {
    if (!WasGiven(job, flag)) continue;
    const std::string text = FieldText(job, flag);
    for (const std::string_view item : absl::StrSplit(text, ',', absl::SkipEmpty())) {
      double value = 0;
      if (!absl::SimpleAtod(item, &value) || value < lowest) {
        return BadInput("--", flag, " must be at least ", NumberText(lowest), ", not ", item);
      }
      if (value > highest)
        return BadInput("--", flag, " must be at most ", NumberText(highest), ", not ", item);
    }
  }
  return absl::OkStatus();
}

absl::Status CheckOptimizer(const Job& job) {
  const bool adam = job.optimizer() == Job::adam || job.optimizer() == Job::adamw;
  const bool adagrad = job.optimizer() == Job::adagrad;
  if (adagrad && job.mom() != 0) return BadInput("--mom is for sgd and nag");
  for (const std::string_view flag : {"beta1", "beta2", "epsilon"}) {
    if (!adam && !(adagrad && flag == "epsilon") && WasGiven(job, flag))
      return BadInput("--", flag, " needs --optimizer=adam or adamw");
  }
  if (adam && job.mom() != 0) return BadInput("--mom is for sgd and nag; Adam has --beta1");
  if (job.optimizer() == Job::nag && job.mom() == 0)
    return BadInput("--optimizer=nag needs --mom, such as 0.9");
  if (job.lr_schedule() == Job::cosine && !job.lr_step_epochs().empty()) {
    return BadInput("give --lr_schedule=cosine or --lr_step_epochs, not both");
  }
  return absl::OkStatus();
}

absl::Status CheckStoreAndDevice(const Job& job) {
  RETURN_IF_ERROR(CheckStoreName(job.kv_store()));
  const std::vector<std::string> compressions = {"none", "fp16", "bf16", "2bit"};
  if (std::ranges::find(compressions, job.gc_type()) == compressions.end())
    return BadInput("unknown --gc_type ", Quoted(job.gc_type()),
                    Suggestion(job.gc_type(), compressions));
  if (job.device() != "auto" && job.device() != "cpu" && job.device() != "cuda") {
    return BadInput("--device must be auto, cpu or cuda, not ", Quoted(job.device()));
  }
  if (job.device() == "cpu" && (!job.gpus().empty() || job.fast_math()))
    return BadInput(job.gpus().empty() ? "--fast_math" : "--gpus",
                    " does not go with --device=cpu");
  if (std::ssize(std::set(job.gpus().begin(), job.gpus().end())) < job.gpus_size())
    return BadInput("--gpus names a GPU twice");
  if (job.dtype() != "float32" && job.dtype() != "tf32" && job.dtype() != "bfloat16")
    return BadInput("--dtype must be float32, tf32 or bfloat16, not ", Quoted(job.dtype()));
  if (job.device() == "cpu" && job.dtype() == "tf32")
    return BadInput("--dtype=tf32 is for GPUs; with --device=cpu give --dtype=float32");
  return absl::OkStatus();
}

absl::Status CheckAugmentation(const Job& job) {
  if (job.min_random_scale() > job.max_random_scale())
    return BadInput("--min_random_scale is above --max_random_scale");
  if (job.random_resized_crop() && job.pad_size() > 0)
    return BadInput("give --random_resized_crop or --pad_size, not both");
  if (job.pad_size() > 0 && !job.random_crop())
    return BadInput("--pad_size needs --random_crop=1; a centred crop never reaches the padding");
  return absl::OkStatus();
}

absl::Status CheckData(const Job& job) {
  for (const auto& [flag, data] : {std::pair("label_train", "data_train"),
                                   {"data_train_idx", "data_train"},
                                   {"label_val", "data_val"},
                                   {"data_val_idx", "data_val"}}) {
    if (!FieldText(job, flag).empty() && FieldText(job, data).empty())
      return BadInput("--", flag, " needs --", data);
  }
  if (WasGiven(job, "window_label") && job.window() == 0)
    return BadInput("--window_label needs --window");
  if (job.benchmark() && !(job.data_train().empty() && job.data_val().empty())) {
    return BadInput("--benchmark makes up its data; leave out --data_train and --data_val");
  }
  if (job.benchmark() && (job.val_split() > 0 || job.standardize()))
    return BadInput("--benchmark makes up its data; leave out --val_split and --standardize");
  if (job.val_split() > 0 && !job.data_val().empty())
    return BadInput("give --val_split or --data_val, not both");
  if (WasGiven(job, "data_train") && job.data_train().empty()) {
    return BadInput(
        "--data_train is empty; give a path, or leave the flag out to train on the sample");
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckStoreName(const std::string& name) {
  const std::vector<std::string> names = {
      "dist_sync", "dist_async", "dist", "dist_device_sync", "dist_sync_device", "local", "device"};
  if (std::ranges::find(names, name) != names.end()) return absl::OkStatus();
  return BadInput("unknown --kv_store ", Quoted(name), Suggestion(name, names));
}

absl::Status CheckJob(const Job& job) {
  if (job.resume() && job.out().empty())
    return BadInput("--resume needs --out=DIR, the folder of the run to go on with");
  if (WasGiven(job, "batch_size") && WasGiven(job, "global_batch_size")) {
    return BadInput(
        "give --batch_size (for each worker) or --global_batch_size (for the whole job), not both");
  }
  RETURN_IF_ERROR(CheckLimits(job));
  // The flags that a resumed job leaves out are those of its checkpoint.
  if (job.resume() && job.num_shards() == 0) return absl::OkStatus();
  RETURN_IF_ERROR(CheckOptimizer(job));
  RETURN_IF_ERROR(CheckStoreAndDevice(job));
  RETURN_IF_ERROR(CheckAugmentation(job));
  return CheckData(job);
}

}  // namespace lockstep
