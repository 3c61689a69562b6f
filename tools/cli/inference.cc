#include "tools/cli/inference.h"

#include <cmath>
#include <cstdio>
#include <numeric>
#include <ranges>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/host.h"
#include "base/text.h"
#include "checkpoint/description.h"
#include "engine/hardware.h"
#include "engine/statistics.h"
#include "job/job.h"
#include "job/run_folder.h"
#include "protocol/starting_weights.h"

namespace lockstep {
namespace {

void Note(const std::string& text) { std::fprintf(stderr, "%s\n", Printable(text).c_str()); }

// Whether the layer `name` only moves the values of `source` about, `or_some` of them.
bool HasValuesOf(const ModelFile& model, std::string name, const std::string& source,
                 bool or_some) {
  for (const auto& [layer, line] : model.layers | std::views::reverse) {
    const bool moves = layer.has_reshape() || layer.has_flatten() || (or_some && layer.has_slice());
    if (name != source && layer.name() == name && moves) name = layer.input(0);
  }
  return name == source;
}

// Whether --feature_columns names other features than training's, in whatever order.
bool ChoosesOtherFeatures(const proto::Description& description, const proto::Job& flags) {
  if (flags.feature_columns().empty()
          ? !WasGiven(flags, "feature_columns") || description.flags().feature_columns().empty()
          : flags.feature_columns() == description.flags().feature_columns())
    return false;
  std::vector<std::string> trained = NamesOf(description, kDataField);
  if (trained.empty()) return true;
  trained.pop_back();
  std::vector<std::string> given = absl::StrSplit(flags.feature_columns(), ',');
  for (std::string& name : given) absl::StripAsciiWhitespace(&name);
  if (std::ranges::is_permutation(given, trained)) return false;
  Note(absl::StrCat("warning: --feature_columns=", flags.feature_columns(),
                    " takes the place of training's ", absl::StrJoin(trained, ","),
                    ", in that order"));
  return true;
}

// Training's flags for a CSV only settle doubt, since another file may be saved otherwise.
absl::StatusOr<Problem> OpenData(proto::Job job, const proto::Job& trained, const std::string& path,
                                 bool scores, const ModelFile& model,
                                 const Problem::Training& training) {
  absl::StatusOr<Problem> problem = Problem::ForInference(job, path, scores, model, training);
  const bool has_hints = !trained.csv_decimal().empty() || !trained.csv_separator().empty();
  if (problem.ok() || !has_hints || !job.csv_decimal().empty() || !job.csv_separator().empty())
    return problem;
  job.set_csv_decimal(trained.csv_decimal());
  job.set_csv_separator(trained.csv_separator());
  absl::StatusOr<Problem> hinted = Problem::ForInference(job, path, scores, model, training);
  if (!hinted.ok() || FindFarFromTraining(job, *hinted)) return problem;
  Note(absl::StrCat(
      "warning: ", problem.status().message(), "; for now it is read with training's",
      trained.csv_decimal().empty() ? "" : " --csv_decimal=", trained.csv_decimal(),
      trained.csv_separator().empty() ? "" : " --csv_separator=", trained.csv_separator()));
  return hinted;
}

// What the data is to be matched with. Columns that the flags choose win.
Problem::Training TrainingOf(const proto::Description& description, const proto::Job& flags) {
  Problem::Training training = {.fields = description.fields()};
  if (ChoosesOtherFeatures(description, flags)) return training;
  training.columns = NamesOf(description, kDataField);
  if (WasGiven(flags, "label_column") &&
      flags.label_column() != description.flags().label_column() && !training.columns.empty())
    training.columns.back().clear();
  const auto data = std::ranges::find(description.fields(), kDataField, &proto::Field::name);
  if (data != description.fields().end()) {
    const Shape shape(data->shape().begin(), data->shape().end());
    training.features =
        CheckedNumValues(shape, INT32_MAX).value_or(0) / std::max(1, description.flags().window());
  }
  return training;
}

}  // namespace

absl::StatusOr<proto::Job> Inference::JobOf(const CommandLine& line) {
  ASSIGN_OR_RETURN(proto::Job job, JobFromFlags());
  if (line.rest.size() + (job.init_from().empty() ? 0 : 1) != 1)
    return BadInput("give one trained model: a run's folder, or its weights, as with --init_from");
  const std::string path = line.rest.empty() ? job.init_from() : line.rest[0];
  if (IsFolder(path) && !Exists(ModelPath(path)))
    return BadInput(path, " has no model.safetensors",
                    HoldsCheckpoint(path) ? ", since its job has not finished; give a folder in " +
                                                CheckpointsFolder(path)
                                          : "");
  if (IsFolder(path) && Exists(BestPath(path)))
    Note("These are the last epoch's weights; for the best epoch's, give " + BestPath(path));
  job.set_init_from(IsFolder(path) ? ModelPath(path) : path);
  return job;
}

absl::Status Inference::Open(proto::Job& job, const std::string& path, bool scores) {
  ASSIGN_OR_RETURN(const std::optional<proto::Description> description,
                   ReadDescription(job.init_from()));
  const bool names_model = WasGiven(job, "model") || !job.network().empty();
  Problem::Training training;
  std::optional<std::string> model_text;
  if (description) {
    training = TrainingOf(*description, job);
    RETURN_IF_ERROR(AdoptDescribedFlags(*description, job));
    if (const auto differences =
            DifferencesInPreprocessing(*description, DescriptionOf(job, {}, {}));
        !differences.empty())
      Note("warning: the flags differ from training's: " + absl::StrJoin(differences, "; "));
    if (description->has_model_text() && !names_model) {
      model_text = description->model_text();
      if (!description->flags().has_model()) job.set_model("the model in " + job.init_from());
    }
  }
  ASSIGN_OR_RETURN(const ModelFile model, LoadModel(job, model_text));
  ASSIGN_OR_RETURN(weights_, ReadWeightsFile(job.init_from()));
  ASSIGN_OR_RETURN(problem_, OpenData(job, description.value_or(proto::Description()).flags(), path,
                                      scores, model, training));
  if (const auto far = FindFarFromTraining(job, problem_))
    Note("warning: in " + path + ", " + *far);
  if (description) classes_ = NamesOf(*description, kLabelField);
  for (const Dataset::Field& field : problem_.val.dataset->fields()) {
    if (field.name == kLabelField && classes_.empty()) classes_ = field.names;
  }
  for (const std::string& note : problem_.val.dataset->notes) Note(note);
  SetUnits(training.fields, problem_.graph->tensors);
  for (const proto::Field& field : training.fields) {
    if (field.name() != kDataField && field.mean_size() == 1 && field.deviation_size() == 1)
      label_scaling_ = {field.mean(0), field.deviation(0)};
  }
  ASSIGN_OR_RETURN(layout_, Layout::Make(problem_.graph->tensors));
  absl::Status fits = FitWeights(layout_.tensors(), /*new_head=*/false, weights_).status();
  if (!fits.ok() && !description && !names_model)
    fits = BadInput(fits.message(), "; the file does not describe its model, so give --model");
  return InContext(job.init_from(), fits);
}

absl::StatusOr<std::unique_ptr<Inference>> Inference::Make(proto::Job job, const std::string& path,
                                                           bool scores) {
  Hardware::PrepareProcess();
  auto self = std::make_unique<Inference>();
  RETURN_IF_ERROR(self->Open(job, path, scores));
  ASSIGN_OR_RETURN(const Hardware hardware, Hardware::Find(job));
  ASSIGN_OR_RETURN(self->device_, hardware.OpenOne(job));
  self->batch_size_ = std::min<int64_t>(
      self->size(), job.global_batch_size() > 0 ? job.global_batch_size() : job.batch_size());
  const Engine::Options options = {
      .max_batch = self->batch_size_,
      .training = false,
      .is_bfloat16 = job.dtype() == "bfloat16",
      .data_threads = DataThreads(job, UsableCores(), hardware.gpus().empty() ? 0 : 1)};
  ASSIGN_OR_RETURN(self->engine_,
                   Engine::Make(*self->problem_.graph, self->layout_, *self->device_, options));
  RETURN_IF_ERROR(self->Upload());
  RETURN_IF_ERROR(self->StartReading(job.seed()));
  return self;
}

absl::Status Inference::Upload() {
  for (int chunk = 0; chunk < layout_.num_chunks(); ++chunk) {
    const std::vector<float> values = StartingBlock(layout_, chunk, 0, weights_);
    device_->Upload(values, engine_.tensors.ptr + layout_.ChunkRange(chunk).begin);
    RETURN_IF_ERROR(device_->Synchronize(device_->Record(Stream::kCopy)));
  }
  return absl::OkStatus();
}

absl::Status Inference::StartReading(uint64_t seed) {
  return engine_.feeder->Start(
      [this, seed, next = int64_t{0}]() mutable -> std::optional<Loader::Request> {
        std::vector<int64_t> samples(std::min(batch_size_, size() - next));
        if (samples.empty()) return std::nullopt;
        std::iota(samples.begin(), samples.end(), next);
        next += std::ssize(samples);
        return Loader::Request{problem_.val.dataset.get(), problem_.val.columns, std::move(samples),
                               EvaluationRandom(seed, 0)};
      },
      [] { return absl::OkStatus(); });
}

absl::StatusOr<Executor::Batch> Inference::NextBatch() {
  ASSIGN_OR_RETURN(Executor::Batch batch, engine_.feeder->Next([] { return absl::OkStatus(); }));
  RETURN_IF_ERROR(
      engine_.LookUpRows([&](int table, std::span<const int64_t> ids, std::span<float> rows) {
        const StoredTensor& stored = weights_.at(layout_.tensors()[table].name());
        const int64_t width = stored.shape[1];
        for (size_t i = 0; i < ids.size(); ++i)
          stored.Read(ids[i] * width, rows.subspan(i * width, width));
        return absl::OkStatus();
      }));
  return batch;
}

absl::StatusOr<std::vector<double>> Inference::Run() {
  std::vector<double> totals;
  for (int64_t done = 0; done < size(); done += batch_size_) {
    ASSIGN_OR_RETURN(const Executor::Batch batch, NextBatch());
    RETURN_IF_ERROR(engine_.AddMetrics(batch, nobody_, totals));
  }
  return totals;
}

absl::StatusOr<std::vector<double>> Inference::Run(size_t output, Taker take) {
  const Graph& graph = *problem_.graph;
  std::vector<DeviceBuffer> buffers;
  std::vector<DevicePtr> outputs;
  for (const int id : graph.outputs) {
    ASSIGN_OR_RETURN(buffers.emplace_back(),
                     device_->Allocate(batch_size_ * graph.values[id].size()));
    outputs.push_back(buffers.back().ptr);
  }
  const int64_t width = NumValues(ShapeOf(output));
  const ModelFile& model = problem_.model;
  const std::string& name = model.outputs[output].message;
  const std::string& prediction = model.scores[0].message.input();
  const bool is_scaled =
      label_scaling_ && (HasValuesOf(model, name, prediction, /*or_some=*/true) ||
                         HasValuesOf(model, prediction, name, /*or_some=*/false));
  if (label_scaling_ && !is_scaled)
    Note(absl::StrCat("warning: the output ", Quoted(name),
                      " is not what the loss reads, so it is "
                      "left as the model computes it from standardized numbers"));
  std::vector<double> totals;
  for (int64_t done = 0; done < size(); done += batch_size_) {
    ASSIGN_OR_RETURN(const Executor::Batch batch, NextBatch());
    RETURN_IF_ERROR(engine_.AddMetrics(batch, nobody_, totals, outputs));
    std::vector<float> values(batch.size * width);
    device_->Download(outputs[output], values);
    RETURN_IF_ERROR(device_->Synchronize(device_->Record(Stream::kCopy)));
    if (is_scaled) {
      const auto [mean, deviation] = *label_scaling_;
      for (float& value : values) value = static_cast<float>(value * deviation + mean);
    }
    for (int64_t i = 0; i < batch.size; ++i)
      RETURN_IF_ERROR(take(done + i, std::span(values).subspan(i * width, width)));
  }
  return totals;
}

const Shape& Inference::ShapeOf(size_t output) const {
  return problem_.graph->values[problem_.graph->outputs[output]].shape;
}

bool Inference::LacksName(int64_t label) const {
  return !classes_.empty() && label >= std::ssize(classes_);
}

std::string Inference::ClassName(int64_t label) const {
  return label < std::ssize(classes_) ? classes_[label] : absl::StrCat(label);
}

int64_t Inference::ClassesOf(size_t output) const {
  const proto::Model::Score& loss = problem_.model.scores[0].message;
  const Shape& shape = ShapeOf(output);
  const int64_t logits = NumValues(shape);
  if (loss.input() != problem_.model.outputs[output].message) return 0;
  if (loss.type() == proto::Model::Score::binary_cross_entropy) return logits == 1 ? 2 : 0;
  const int64_t axis = loss.axis() + (loss.axis() < 0 ? std::ssize(shape) : 0);
  const bool is_one_row =
      Range{0, std::ssize(shape)}.Contains(axis) && logits > 1 && shape[axis] == logits;
  return loss.type() == proto::Model::Score::cross_entropy && is_one_row ? logits : 0;
}

Choice Choice::Of(std::span<const float> logits) {
  if (logits.size() == 1) return Of(std::array{0.0F, logits[0]});
  const auto best = std::ranges::max_element(logits);
  double total = 0;
  for (const double logit : logits) total += std::exp(logit - *best);
  return {best - logits.begin(), 1 / total};
}

}  // namespace lockstep
