#include "job/job.h"

#include <gflags/gflags.h>

#include <algorithm>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "base/text.h"
#include "job/checks.h"
#include "job/fields.h"

namespace lockstep {
namespace {

constexpr std::string_view kRankMark = "{rank}";

// PyTorch's default rate would barely move on the sample, and a first run should show learning.
void UseSampleOptimizer(proto::Job& job) {
  if (WasGiven(job, "optimizer") || WasGiven(job, "lr") || WasGiven(job, "mom")) return;
  job.set_lr(0.05);
  job.set_mom(0.9);
  job.add_given("lr");
  job.add_given("mom");
}

// Turns MXNet's --network and --num_layers into --model.
absl::Status ResolveNetwork(proto::Job& job) {
  if (job.network().empty())
    return job.num_layers() == 0 ? absl::OkStatus()
                                 : BadInput("--num_layers needs --network=resnet");
  if (WasGiven(job, "model")) return BadInput("give --model or --network, not both");
  const bool is_resnet =
      job.network() == "resnet" && (job.num_layers() == 50 || job.num_layers() == 0);
  if (!is_resnet && (job.network() != "lenet" || job.num_layers() != 0)) {
    return BadInput(
        "--network knows lenet, and resnet with --num_layers=50; for others use --model, with "
        "resnet18, resnet50 or a model file");
  }
  job.set_model(is_resnet ? "resnet50_v2" : "lenet");
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<proto::Job> JobFromFlags() {
  proto::Job job;
  for (const std::string& name : JobFlagNames()) {
    const auto flag = gflags::GetCommandLineFlagInfoOrDie(name.c_str());
    RETURN_IF_ERROR(SetField(name, flag.current_value, job));
    if (!flag.is_default) job.add_given(name);
  }
  RETURN_IF_ERROR(CheckJob(job));
  RETURN_IF_ERROR(ResolveNetwork(job));
  if (job.optimizer() == proto::Job::adagrad && !WasGiven(job, "epsilon")) job.set_epsilon(1e-10);
  return job;
}

std::vector<std::string> JobFlagsOf(const CommandLine& line) {
  std::vector<std::string> flags;
  for (const std::string& name : JobFlagNames()) {
    const std::vector<std::string> values = AllValues(line, name);
    if (!values.empty()) flags.push_back(absl::StrCat("--", name, "=", values.back()));
  }
  return flags;
}

void ImplyKeepBest(proto::Job& job) {
  if (job.patience() > 0 && job.keep_best().empty()) job.set_keep_best("val_loss");
}

absl::Status FitToWorkers(int num_workers, proto::Job& job) {
  ImplyKeepBest(job);
  if (UsesSample(job)) UseSampleOptimizer(job);
  job.set_num_shards(IsSharded(job.data_train()) || IsSharded(job.data_val()) ? num_workers : 1);
  if (job.slices() == 0) {  // For now. Workers with several GPUs will get more.
    job.set_slices(num_workers);
    job.mutable_given()->erase(
        std::remove(job.mutable_given()->begin(), job.mutable_given()->end(), "slices"),
        job.mutable_given()->end());
  }
  if (job.global_batch_size() == 0) {
    const int64_t global = int64_t{job.batch_size()} * num_workers;
    if (global > 1 << 24)
      return BadInput("a global batch of ", global, " is past the limit of ", 1 << 24);
    job.set_global_batch_size(static_cast<int32_t>(global));
  }
  if (!IsSharded(job.data_train()) && !IsSharded(job.data_val())) return absl::OkStatus();
  if (job.slices() < num_workers) {
    return BadInput("each shard needs a slice of its own, so --slices must be at least ",
                    num_workers, ", not ", job.slices());
  }
  if (job.uneven() != proto::Job::balance && job.global_batch_size() < num_workers) {
    return BadInput(
        "--uneven=", FieldText(job, "uneven"),
        " takes a sample or more from each shard in a step, so the global batch must be at least ",
        num_workers, ", not ", job.global_batch_size());
  }
  return absl::OkStatus();
}

absl::Status AdoptFlags(const proto::Job& from, proto::Job& job) {
  for (const std::string& flag : JobFlagNames()) {
    if (!WasGiven(from, flag)) continue;
    RETURN_IF_ERROR(SetField(flag, FieldText(from, flag), job));
    if (flag == "global_batch_size")
      job.mutable_given()->erase(
          std::remove(job.mutable_given()->begin(), job.mutable_given()->end(), "batch_size"),
          job.mutable_given()->end());
    if (!WasGiven(job, flag)) job.add_given(flag);
  }
  return CheckJob(job);
}

bool ShapesWeights(std::string_view flag) {
  static const std::set<std::string_view> kOthers = {
      "batch_size", "checkpoint_steps", "data_nthreads", "disp_batches", "encrypt",    "gpus",
      "kv_store",   "max_restarts",     "network",       "node_timeout", "num_layers", "out",
      "resume",     "start_timeout",    "step_timeout",  "trace",        "transport"};
  return !kOthers.contains(flag);
}

std::vector<std::string> ReproducingFlags(const proto::Job& job) {
  const std::set<std::string> always = {"model", "global_batch_size", "slices", "threads",
                                        "seed",  "num_epochs"};

  std::vector<std::string> flags;
  for (const std::string& name : JobFlagNames()) {
    if (always.contains(name) || (WasGiven(job, name) && ShapesWeights(name))) {
      flags.push_back(absl::StrCat("--", name, "=", FieldText(job, name)));
    }
  }
  return flags;
}

absl::Status CheckAgrees(const proto::Job& node, const proto::Job& job) {
  for (const std::string& name : JobFlagNames()) {
    // A node's timeouts serve it until it has registered, and only the scheduler writes results.
    if (!WasGiven(node, name) || name.ends_with("_timeout") || name == "out") continue;
    if (FieldText(node, name) != FieldText(job, name)) {
      return BadInput("it was started with --", name, "=", FieldText(node, name),
                      ", but the scheduler with ", Quoted(FieldText(job, name)),
                      "; the scheduler's flags describe the job");
    }
  }
  return absl::OkStatus();
}

int DataThreads(const proto::Job& job, int cores, int gpus) {
  // A checkpoint of format 1 stores a default of 1, which is not to outlive it.
  if (WasGiven(job, "data_nthreads") && job.data_nthreads() > 0) return job.data_nthreads();
  // Each GPU keeps a core busy with queueing its work and waiting for it.
  const int free =
      gpus > 0 ? cores / gpus - 1 : cores - (job.threads() > 0 ? job.threads() : cores);
  return std::clamp(free, 1, kMaxDataThreads);
}

bool WasGiven(const proto::Job& job, std::string_view flag) {
  return std::ranges::find(job.given(), flag) != job.given().end();
}

bool IsSharded(std::string_view path) { return absl::StrContains(path, kRankMark); }

std::string ShardPath(std::string_view path, int rank) {
  return absl::StrReplaceAll(path, {{kRankMark, absl::StrCat(rank)}});
}

}  // namespace lockstep
