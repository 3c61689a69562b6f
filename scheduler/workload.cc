#include "scheduler/workload.h"

#include <algorithm>

#include "absl/crc/crc32c.h"
#include "absl/strings/str_join.h"
#include "base/bytes.h"
#include "base/text.h"
#include "job/job.h"
#include "scheduler/shard_fields.h"

namespace lockstep {
namespace {

using proto::Ready;
using proto::Shard;

// The training data or the validation data.
struct DataSet {
  const std::string& (*path)(const proto::Job&);
  int64_t (Shard::*samples)() const;
  uint32_t (Shard::*fingerprint)() const;

  bool IsSame(const Shard& a, const Shard& b) const {
    return (a.*samples)() == (b.*samples)() && (a.*fingerprint)() == (b.*fingerprint)();
  }
};

const DataSet kTrain = {TrainPath, &Shard::train_samples, &Shard::train_fingerprint};
const DataSet kVal = {ValPath, &Shard::val_samples, &Shard::val_fingerprint};

std::string FieldsText(const Ready& ready, bool with_names) {
  return absl::StrJoin(ready.fields(), ", ", [&](std::string* out, const proto::Field& field) {
    absl::StrAppend(out, field.name(), " ", ShapeText(field.shape()));
    if (with_names && !field.classes().empty())
      absl::StrAppend(out, " named ", absl::StrJoin(field.classes(), "/"));
  });
}

// Such as "fc.weight [10, 4] against fc.weight [5, 4]", or "" if they are alike.
std::string FirstDifference(const TensorSpecs& a, const TensorSpecs& b, bool with_metrics) {
  const auto texts = [&](const TensorSpecs& tensors) {
    std::vector<std::string> all;
    for (const proto::TensorSpec& tensor : tensors) {
      if (with_metrics || tensor.kind() != proto::TensorSpec::METRIC)
        all.push_back(absl::StrCat(tensor.kind() == proto::TensorSpec::TABLE ? "the table " : "",
                                   tensor.name(), " ", ShapeText(tensor.shape())));
    }
    all.emplace_back("no further tensor");
    return all;
  };
  const std::vector<std::string> first = texts(a);
  const std::vector<std::string> second = texts(b);
  const auto [one, other] = std::ranges::mismatch(first, second);
  return one == first.end() || other == second.end() ? "" : absl::StrCat(*one, " against ", *other);
}

// The weights mean what they do only with the scaling that --standardize has measured.
uint32_t FingerprintWithScaling(const Ready& model) {
  absl::crc32c_t checksum{model.model_fingerprint()};
  for (const proto::Field& field : model.fields()) {
    for (const auto* values : {&field.mean(), &field.deviation()}) {
      for (const double value : *values) checksum = absl::ExtendCrc32c(checksum, BytesOf(value));
    }
  }
  return static_cast<uint32_t>(checksum);
}

}  // namespace

std::vector<int64_t> Workload::ShardSizes(const proto::Job& job, bool of_validation) const {
  const DataSet& set = of_validation ? kVal : kTrain;
  std::vector<int64_t> sizes;
  for (const Shard& shard : std::span(shards).first(IsSharded(set.path(job)) ? shards.size() : 1))
    sizes.push_back((shard.*set.samples)());
  if (std::ranges::all_of(sizes, [](int64_t samples) { return samples == 0; })) sizes.clear();
  return sizes;
}

proto::Manifest Workload::Describe(const proto::Job& job, const proto::Cursor& cursor,
                                   const proto::Tallies& tallies) const {
  proto::Manifest manifest;
  manifest.set_step(tallies.whole_job().steps());
  *manifest.mutable_course() = cursor;
  *manifest.mutable_tallies() = tallies;
  *manifest.mutable_job() = job;
  *manifest.mutable_tensors() = layout.tensors();
  manifest.set_model_fingerprint(FingerprintWithScaling(model));
  manifest.mutable_shards()->Assign(shards.begin(), shards.end());
  return manifest;
}

absl::StatusOr<Workload> Workload::Of(const proto::Job& job, const Roster& roster) {
  Workload workload;
  workload.shards.resize(job.num_shards());
  for (const Member& worker : roster.workers() | std::views::reverse) {
    if (!worker.ready)
      return Failure(worker.Description(), " exited with status 0 before it trained");
    for (const Shard& shard : worker.ready->shards()) workload.shards[shard.number()] = shard;
    if (worker.ready->tensors().empty()) continue;
    workload.model = *worker.ready;
    workload.described_by = worker.Description();
  }
  if (workload.model.kind() == Ready::NATIVE && workload.ShardSizes(job, false).empty())
    return BadInput("the training data ", job.data_train(), " holds no samples");
  ASSIGN_OR_RETURN(const std::vector<proto::Field> fields, JoinFields(job, workload.shards));
  for (const Member& worker : roster.workers()) RETURN_IF_ERROR(workload.CheckWorker(job, worker));
  if (!fields.empty()) workload.model.mutable_fields()->Assign(fields.begin(), fields.end());
  for (Shard& shard : workload.shards) shard.clear_fields();
  workload.model.clear_shards();
  SetUnits(workload.model.fields(), *workload.model.mutable_tensors());
  ASSIGN_OR_RETURN(workload.layout, Layout::Make(workload.model.tensors()));
  if (workload.layout.num_metrics() == 0) return BadInput("the model has no loss");
  return workload;
}

absl::Status Workload::CheckShard(const proto::Job& job, const Member& worker,
                                  const Shard& shard) const {
  if (shard.has_problem()) return Failure(shard.problem());
  if (shard.number() < 0 || shard.number() >= std::ssize(shards))
    return Failure("there is no such shard");
  for (const DataSet& set : {kTrain, kVal}) {
    const std::string& path = set.path(job);
    const Shard& known = shards[IsSharded(path) ? shard.number() : 0];
    if (set.IsSame(shard, known)) continue;
    const int64_t samples = (shard.*set.samples)();
    return BadInput(ShardPath(path, shard.number()), " differs between hosts: the job has ",
                    (known.*set.samples)(), " samples and ", worker.Description(), " finds ",
                    samples, samples == (known.*set.samples)() ? " other ones" : "",
                    worker.restarts > 0 ? "; has it been replaced since the job began?"
                    : IsSharded(path)   ? ""
                                        : "; put {rank} in the path if these are shards");
  }
  return absl::OkStatus();
}

absl::Status Workload::CheckWorker(const proto::Job& job, const Member& worker) const {
  const Ready& ready = *worker.ready;
  if (ready.kind() != model.kind())
    return BadInput(described_by, " and ", worker.Description(), " run different kinds of program");
  for (const Shard& shard : ready.shards()) RETURN_IF_ERROR(CheckShard(job, worker, shard));
  if (ready.tensors().empty()) return absl::OkStatus();
  const bool with_names = !IsSharded(job.data_train());
  if (FieldsText(ready, with_names) != FieldsText(model, with_names))
    return BadInput("the shards differ: ", described_by, " has ", FieldsText(model, with_names),
                    " and ", worker.Description(), " has ", FieldsText(ready, with_names));
  const std::string difference =
      FirstDifference(model.tensors(), ready.tensors(), /*with_metrics=*/true);
  if (!difference.empty() || ready.model_fingerprint() != model.model_fingerprint())
    return BadInput("the model ", model.model_name(), " differs between ", described_by, " and ",
                    worker.Description(), difference.empty() ? "" : ": " + difference);
  if (ready.job().SerializeAsString() != model.job().SerializeAsString())
    return BadInput(described_by, " and ", worker.Description(),
                    " give their jobs a different batch size, seed, number of slices or clip_norm");
  if (ready.is_strict() && ready.device() != model.device())
    return BadInput(described_by, " runs ", model.device(), " and ", worker.Description(), " runs ",
                    ready.device(),
                    ", so their optimizers would drift apart; use equal hosts, or on the CPU set "
                    "ATEN_CPU_CAPABILITY alike with --env");
  return absl::OkStatus();
}

absl::Status Workload::CheckResumes(const proto::Job& job, const proto::Manifest& manifest) const {
  const std::string difference =
      FirstDifference(model.tensors(), manifest.tensors(), /*with_metrics=*/false);
  const bool is_same = manifest.model_fingerprint() == FingerprintWithScaling(model);
  if (!difference.empty() || (!is_same && !job.standardize()))
    return BadInput("cannot resume: the model ", model.model_name(),
                    " differs from the checkpoint's: ",
                    difference.empty() ? "it has the same tensors, but other layers or another loss"
                                       : difference);
  for (int i = 0; i < std::min<int64_t>(std::ssize(shards), manifest.shards_size()); ++i) {
    if (manifest.tallies().has_best() && job.keep_best().starts_with("val_") &&
        kTrain.IsSame(shards[i], manifest.shards(i)) && !kVal.IsSame(shards[i], manifest.shards(i)))
      return BadInput("cannot resume: the validation data differs from the checkpoint's, so its ",
                      job.keep_best(), " cannot be compared with the best so far");
    if (kTrain.IsSame(shards[i], manifest.shards(i))) continue;
    const int64_t before = manifest.shards(i).train_samples();
    return BadInput("cannot resume: the training data ", ShardPath(job.data_train(), i), " has ",
                    shards[i].train_samples(), " samples, but the checkpoint's had ", before,
                    before == shards[i].train_samples() ? " other ones" : "");
  }
  if (is_same) return absl::OkStatus();
  return BadInput("cannot resume: either --standardize finds another mean or deviation in ",
                  job.data_train(), " than the checkpoint had, or the model ", model.model_name(),
                  " has other layers or another loss");
}

}  // namespace lockstep
