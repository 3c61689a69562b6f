// `lockstep eval`: a trained model's metrics, as one line of JSON.

#include <gflags/gflags.h>

#include <cmath>
#include <cstdio>
#include <nlohmann/json.hpp>

#include "base/text.h"
#include "tools/cli/commands.h"
#include "tools/cli/inference.h"

DEFINE_bool(per_class, false, "Add each class's samples, recall and precision.");

namespace lockstep {
namespace {

class ClassCounts {
 public:
  // `inference` must outlive it.
  static absl::StatusOr<ClassCounts> For(const Inference& inference) {
    if (inference.ClassesOf(0) == 0)
      return BadInput("--per_class needs a model whose first output gives each sample one class");
    const std::vector<Dataset::Field> fields = inference.problem().val.dataset->fields();
    const auto label = std::ranges::find(
        fields, inference.problem().model.scores[0].message.target(), &Dataset::Field::name);
    if (label == fields.end()) return BadInput("--per_class needs the classes in the data");
    return ClassCounts(inference, static_cast<int>(label - fields.begin()));
  }

  absl::Status Add(int64_t sample, std::span<const float> logits) {
    const Dataset& dataset = *inference_.problem().val.dataset;
    double label = 0;
    RETURN_IF_ERROR(dataset.ReadExact(sample, label_field_, {&label, 1}));
    const proto::Model::Score& loss = inference_.problem().model.scores[0].message;
    if (loss.has_ignore() && IsIgnored(label, loss.ignore())) return absl::OkStatus();
    if (!(label >= 0 && label < static_cast<double>(counts_.size()) && label == std::trunc(label)))
      return BadInput(dataset.Locate(sample), " has the label ", NumberText(label),
                      ", which is no class");
    const int64_t chosen = Choice::Of(logits).label;
    ++counts_[static_cast<size_t>(label)].samples;
    ++counts_[chosen].chosen;
    if (static_cast<double>(chosen) == label) ++counts_[chosen].right;
    return absl::OkStatus();
  }

  // A share of nothing is null.
  std::string Json() const {
    nlohmann::ordered_json classes = nlohmann::ordered_json::array();
    for (int64_t label = 0; label < std::ssize(counts_); ++label) {
      const auto [samples, chosen, right] = counts_[label];
      classes.push_back({{"name", inference_.ClassName(label)},
                         {"samples", samples},
                         {"recall", static_cast<double>(right) / static_cast<double>(samples)},
                         {"precision", static_cast<double>(right) / static_cast<double>(chosen)}});
    }
    return classes.dump(-1, ' ', false, nlohmann::ordered_json::error_handler_t::replace);
  }

 private:
  struct Counts {
    int64_t samples = 0;
    int64_t chosen = 0;
    int64_t right = 0;
  };

  ClassCounts(const Inference& inference, int label_field)
      : inference_(inference), label_field_(label_field), counts_(inference.ClassesOf(0)) {}

  const Inference& inference_;
  const int label_field_;
  std::vector<Counts> counts_;
};

}  // namespace

absl::StatusOr<int> EvalCommand(const CommandLine& line) {
  ASSIGN_OR_RETURN(const proto::Job job, Inference::JobOf(line));
  if (job.data_val().empty()) return BadInput("usage: lockstep eval RUN --data_val=DATA");
  ASSIGN_OR_RETURN(const auto inference, Inference::Make(job, job.data_val(), /*scores=*/true));
  std::vector<double> totals;
  std::string classes;
  if (FLAGS_per_class) {
    ASSIGN_OR_RETURN(ClassCounts counts, ClassCounts::For(*inference));
    ASSIGN_OR_RETURN(totals, inference->Run(0, std::bind_front(&ClassCounts::Add, &counts)));
    classes = ", \"classes\": " + counts.Json();
  } else {
    ASSIGN_OR_RETURN(totals, inference->Run());
  }
  const int64_t samples = inference->size();
  Figures figures = {{"val_samples", samples}};
  const TensorSpecs& tensors = inference->problem().graph->tensors;
  for (const proto::Metric& metric : MetricsOf(tensors, totals, samples)) {
    if (metric.count() <= 0)
      return BadInput("no label of ", job.data_val(), " counts for the ", metric.name());
    const auto spec = std::ranges::find(tensors, metric.name(), &proto::TensorSpec::name);
    figures.emplace_back("val_" + metric.name(), MetricValue(*spec, metric.sum(), metric.count()));
    if (!std::isfinite(metric.sum()))
      return Failure("the ", metric.name(), " is not finite; look for Inf or NaN in ",
                     job.data_val());
  }
  std::string json = FiguresJson(figures);
  std::puts(json.insert(json.rfind('}'), classes).c_str());
  return 0;
}

}  // namespace lockstep
