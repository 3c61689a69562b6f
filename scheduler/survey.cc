#include "scheduler/survey.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "job/job.h"

namespace lockstep {
namespace {

using proto::Ready;

struct DataReport {
  int64_t (Ready::*samples)() const;
  uint32_t (Ready::*fingerprint)() const;
};

absl::StatusOr<std::vector<int64_t>> Shards(const std::string& path,
                                            std::span<const Member> workers, DataReport report) {
  const Ready& first = *workers[0].ready;
  std::vector<int64_t> shards;
  for (const Member& worker : workers) {
    const Ready& ready = *worker.ready;
    const int64_t samples = (ready.*report.samples)();
    if (IsSharded(path) || shards.empty()) {
      shards.push_back(samples);
    } else if (samples != shards[0] ||
               (ready.*report.fingerprint)() != (first.*report.fingerprint)()) {
      return BadInput(path, " differs between hosts: ", workers[0].Description(), " finds ",
                      shards[0], " samples and ", worker.Description(), " finds ", samples,
                      samples == shards[0] ? " other ones" : "",
                      "; put {rank} in the path if these are shards");
    }
  }
  return shards;
}

std::string FieldsText(const Ready& ready) {
  return absl::StrJoin(ready.fields(), ", ", [](std::string* out, const proto::Field& field) {
    absl::StrAppend(out, field.name(), " ", ShapeText(field.shape()));
    if (!field.classes().empty())
      absl::StrAppend(out, " named ", absl::StrJoin(field.classes(), "/"));
  });
}

bool SameTensors(const Ready& a, const Ready& b) {
  return std::ranges::equal(a.tensors(), b.tensors(), {}, &proto::TensorSpec::SerializeAsString,
                            &proto::TensorSpec::SerializeAsString);
}

bool AllEmpty(const std::vector<int64_t>& shards) {
  return std::ranges::all_of(shards, [](int64_t samples) { return samples == 0; });
}

}  // namespace

absl::StatusOr<Survey> Survey::Of(const proto::Job& job, std::span<const Member> workers) {
  Survey survey;
  ASSIGN_OR_RETURN(survey.train_shards, Shards(job.data_train(), workers,
                                               {&Ready::train_samples, &Ready::train_fingerprint}));
  if (AllEmpty(survey.train_shards))
    return BadInput("the training data ", job.data_train(), " holds no samples");
  ASSIGN_OR_RETURN(survey.val_shards,
                   Shards(job.data_val(), workers, {&Ready::val_samples, &Ready::val_fingerprint}));
  if (AllEmpty(survey.val_shards)) {
    if (!job.data_val().empty())
      return BadInput("the validation data ", job.data_val(), " holds no samples");
    survey.val_shards.clear();
  }
  const auto has_samples = [](const Member& worker) { return worker.ready->train_samples() != 0; };
  const Member& model = *std::ranges::find_if(workers, has_samples);
  survey.model = *model.ready;
  for (const Member& worker : workers) {
    if (!has_samples(worker)) continue;
    if (FieldsText(*worker.ready) != FieldsText(survey.model)) {
      return BadInput("the shards differ: ", model.Description(), " has ", FieldsText(survey.model),
                      " and ", worker.Description(), " has ", FieldsText(*worker.ready));
    }
    if (!SameTensors(*worker.ready, survey.model)) {
      return BadInput("the model ", job.model(), " differs between ", model.Description(), " and ",
                      worker.Description());
    }
  }
  ASSIGN_OR_RETURN(survey.layout, Layout::Make(survey.model.tensors()));
  if (survey.layout.num_metrics() == 0) return BadInput("the model has no loss");
  return survey;
}

}  // namespace lockstep
