#include "engine/problem.h"

#include <algorithm>
#include <cmath>

#include "absl/crc/crc32c.h"
#include "absl/strings/str_split.h"
#include "base/file.h"
#include "base/text.h"
#include "data/augment.h"
#include "data/split.h"
#include "data/synthetic.h"
#include "job/job.h"

namespace lockstep {
namespace {

DataRequest RequestFor(const ModelFile& model, const proto::Job& job, bool scores) {
  DataRequest request = {.job = job};
  for (const auto& [input, line] : model.inputs) {
    if (scores || input.name() != kLabelField)
      request.wanted.push_back({input.name(), input.optional()});
    if (input.name() == kDataField)
      request.usual_shape.assign(input.shape().begin(), input.shape().end());
  }
  for (const auto& [score, line] :
       std::span(model.scores).first(scores ? model.scores.size() : 0)) {
    const bool is_layer = std::ranges::any_of(
        model.layers, [&](const auto& layer) { return layer.message.name() == score.target(); });
    if (!is_layer && !request.Wants(score.target())) request.wanted.push_back({score.target()});
  }
  const proto::Model::Score& loss = model.scores[0].message;
  request.has_numbered_labels = IsRegression(loss);
  request.ignores_nan_labels = loss.has_ignore() && std::isnan(loss.ignore());
  return request;
}

std::string SamplePath(std::string_view part) {
  return InstalledTree() / "share/lockstep/fashion-mnist" /
         absl::StrCat(part, "-images-idx3-ubyte.gz");
}

absl::StatusOr<std::unique_ptr<Dataset>> MakeUpData(const ModelFile& model, const proto::Job& job) {
  constexpr int64_t kDefaultSteps = 100;
  if (ChangesPixels(job))
    return BadInput(
        "--benchmark makes up its data, so of the image flags only --image_shape applies");
  ASSIGN_OR_RETURN(const Graph graph, BuildWithoutData(model, job));
  std::vector<SyntheticField> fields;
  for (const GraphInput& input : graph.inputs) {
    if (!input.weigh)
      fields.push_back({input.name, graph.values[input.value].shape, input.index_limit});
  }
  return MakeSyntheticDataset(fields, job.num_examples() > 0
                                          ? job.num_examples()
                                          : kDefaultSteps * job.global_batch_size());
}

absl::Status BindSource(const Graph& graph, const Fields& expected, Source& source) {
  source.columns.clear();
  if (source.size() == 0) return absl::OkStatus();
  const std::vector<Dataset::Field> fields = source.dataset->fields();
  for (const GraphInput& input : graph.inputs) {
    const auto field = std::ranges::find(fields, input.name, &Dataset::Field::name);
    const proto::Field& trained = *std::ranges::find(expected, input.name, &proto::Field::name);
    const auto& sizes = trained.shape();
    if (field == fields.end() ||
        WithoutOnes(field->shape) != WithoutOnes({sizes.begin(), sizes.end()})) {
      return BadInput(source.dataset->Locate(0), ": expected ", Quoted(input.name),
                      " to have the shape ", ShapeText(sizes), ", as in the training data, found ",
                      field == fields.end() ? "no such array" : ShapeText(field->shape));
    }
    const int index = static_cast<int>(field - fields.begin());
    if (input.index_limit > 0)
      RETURN_IF_ERROR(CheckIndices(*source.dataset, index, input.index_limit, input.index_meaning,
                                   input.ignored));
    Loader::Column& column =
        source.columns.emplace_back(index, graph.values[input.value].size(), input.index_limit);
    column.ignored = input.ignored;
    column.weigh = input.weigh;
    if (input.index_limit > 0 || input.weigh) continue;
    if (trained.mean().empty()) {
      column.byte_scaling = field->byte_scaling;
    } else if (trained.mean_size() == trained.deviation_size() &&
               (trained.mean_size() == 1 ||
                (!sizes.empty() && trained.mean_size() == *sizes.rbegin()))) {
      column.mean.assign(trained.mean().begin(), trained.mean().end());
      column.deviation.assign(trained.deviation().begin(), trained.deviation().end());
    } else {
      return BadInput(source.dataset->Locate(0), ": the model was trained on ",
                      Count(trained.mean_size(), "feature"), ", but ", Quoted(input.name),
                      " has the shape ", ShapeText(sizes));
    }
  }
  return absl::OkStatus();
}

// Outside 0 to 1, binary cross-entropy falls without end.
absl::Status CheckFractions(const proto::Model::Score& score, const Source& source) {
  if (source.size() == 0 || score.target() == kDataField) return absl::OkStatus();
  const std::vector<Dataset::Field> fields = source.dataset->fields();
  const auto field = std::ranges::find(fields, score.target(), &Dataset::Field::name);
  if (field == fields.end()) return absl::OkStatus();
  const auto ignored = score.has_ignore() ? std::optional(score.ignore()) : std::nullopt;
  std::vector<double> values(NumValues(field->shape));
  for (int64_t sample = 0; sample < source.size(); ++sample) {
    RETURN_IF_ERROR(
        source.dataset->ReadExact(sample, static_cast<int>(field - fields.begin()), values));
    for (const double value : values) {
      if ((value >= 0 && value <= 1) || IsIgnored(value, ignored)) continue;
      return BadInput(source.dataset->Locate(sample), " has the ", field->name, " ",
                      NumberText(value), ", but binary_cross_entropy needs numbers from 0 to 1");
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<Dataset>> OpenPart(const DataRequest& request) {
  ASSIGN_OR_RETURN(std::unique_ptr<Dataset> whole, OpenDataset(request));
  if (request.job.val_split() == 0) return whole;
  return SplitDataset(request, std::move(whole));
}

void FollowNames(const Fields& fields, bool with_classes, DataRequest& request) {
  for (const proto::Field& field : fields) {
    const std::vector<std::string> names(field.classes().begin(), field.classes().end());
    if (field.name() == kLabelField) request.has_numbered_labels = names.empty();
    if (field.name() == kLabelField && with_classes) request.classes = names;
    if (field.name() == kDataField) request.columns = names;
  }
}

}  // namespace

absl::StatusOr<ModelFile> LoadModel(const proto::Job& job, const std::optional<std::string>& text) {
  Variables settings;
  if (job.num_classes() > 0) settings["num_classes"] = job.num_classes();
  if (WasGiven(job, "dropout")) settings["dropout"] = job.dropout();
  const std::string& name = job.model();
  const std::optional<std::string_view> built_in = BuiltInModel(name);
  if (!built_in && !text && !Exists(name) && name.find_first_of("./") == std::string::npos) {
    return BadInput("the model ", Quoted(name), " is neither built in nor a file",
                    Suggestion(name, BuiltInModelNames()));
  }
  ASSIGN_OR_RETURN(const std::string source, built_in ? std::string(*built_in)
                                             : text   ? *text
                                                      : ReadFile(name, kMaxModelFileBytes));
  ASSIGN_OR_RETURN(ModelFile model,
                   ParseModel(source, built_in ? name + ".model" : name, settings));
  if (job.top_k() > 0) {
    if (model.scores[0].message.type() != proto::Model::Score::cross_entropy)
      return BadInput("--top_k needs a model with classes");
    auto& [metric, line] = model.scores.emplace_back(model.scores[0]);
    metric.set_type(proto::Model::Score::top_k);
    metric.clear_class_weights();
    metric.set_k(job.top_k());
  }
  return model;
}

uint32_t Fingerprint(const ModelFile& model) {
  std::string bytes = model.scores[0].message.SerializeAsString();
  for (const auto& [layer, line] : model.layers) layer.AppendToString(&bytes);
  for (const auto& [name, cell] : model.cells) {
    for (const auto& [layer, line] : cell.layers) layer.AppendToString(&bytes);
  }
  return static_cast<uint32_t>(absl::ComputeCrc32c(bytes));
}

absl::StatusOr<Graph> BuildWithoutData(const ModelFile& model, const proto::Job& job) {
  BuildOptions options = {.invent_missing = true};
  if (!job.image_shape().empty())
    options.data[std::string(kDataField)].assign(job.image_shape().begin(),
                                                 job.image_shape().end());
  absl::StatusOr<Graph> graph = BuildGraph(model, options);
  const auto lacks_shape = [](const auto& input) {
    return input.message.name() == kDataField && input.message.shape().empty();
  };
  if (graph.ok() || !options.data.empty() || std::ranges::none_of(model.inputs, lacks_shape))
    return graph;
  return BadInput(graph.status().message(),
                  "; the input 'data' has no shape, so give it one, or give --data_train");
}

Fields Source::fields() const {
  Fields fields;
  for (const auto& [name, shape, names, byte_scaling] : dataset->fields()) {
    proto::Field& field = *fields.Add();
    field.set_name(name);
    field.mutable_shape()->Assign(shape.begin(), shape.end());
    field.mutable_classes()->Assign(names.begin(), names.end());
  }
  return fields;
}

absl::StatusOr<Problem> Problem::ForTraining(const proto::Job& job, int shard, ModelFile model,
                                             const Fields& of_all) {
  Problem problem = {
      .model = std::move(model),
      .frozen = absl::StrSplit(job.freeze(), absl::ByAnyChar(", "), absl::SkipEmpty())};
  if (job.benchmark()) {
    ASSIGN_OR_RETURN(problem.train.dataset, MakeUpData(problem.model, job));
    return problem;
  }
  DataRequest request = RequestFor(problem.model, job, /*scores=*/true);
  request.training = true;
  request.path = UsesSample(job) ? SamplePath("train") : ShardPath(job.data_train(), shard);
  request.label_path = ShardPath(job.label_train(), shard);
  request.index_path = ShardPath(job.data_train_idx(), shard);
  FollowNames(of_all, /*with_classes=*/true, request);
  ASSIGN_OR_RETURN(problem.train.dataset, OpenPart(request));

  request.training = false;
  if (job.val_split() == 0) {
    request.path = UsesSample(job) && job.data_val().empty() ? SamplePath("t10k")
                                                             : ShardPath(job.data_val(), shard);
    request.label_path = ShardPath(job.label_val(), shard);
    request.index_path = ShardPath(job.data_val_idx(), shard);
  }
  // Beside one shard, the validation data may have classes that only another shard has.
  if (of_all.empty()) FollowNames(problem.train.fields(), !IsSharded(job.data_train()), request);
  if (!request.path.empty()) {
    ASSIGN_OR_RETURN(problem.val.dataset, OpenPart(request));
  }
  return problem;
}

absl::StatusOr<Problem> Problem::ForInference(const proto::Job& job, const std::string& path,
                                              bool scores, ModelFile model,
                                              const Training& training) {
  Problem problem = {std::move(model)};
  DataRequest request = RequestFor(problem.model, job, scores);
  request.path = path;
  request.label_path = job.label_val();
  request.index_path = job.data_val_idx();
  FollowNames(training.fields, /*with_classes=*/true, request);
  request.columns = training.columns;
  request.features = training.features;
  ASSIGN_OR_RETURN(problem.val.dataset, OpenDataset(request));
  if (problem.val.size() == 0) return BadInput(path, " holds no samples");
  Fields fields = problem.val.fields();
  for (proto::Field& field : fields) {
    const auto trained = std::ranges::find(training.fields, field.name(), &proto::Field::name);
    if (trained == training.fields.end()) continue;
    *field.mutable_mean() = trained->mean();
    *field.mutable_deviation() = trained->deviation();
  }
  RETURN_IF_ERROR(problem.Bind(fields, scores));
  return problem;
}

absl::Status Problem::Bind(const Fields& fields, bool scores) {
  BuildOptions options = {.scores = scores, .frozen = frozen};
  for (const proto::Field& field : fields)
    options.data[field.name()].assign(field.shape().begin(), field.shape().end());
  ASSIGN_OR_RETURN(graph, BuildGraph(model, options));
  for (Source* source : {&train, &val}) {
    RETURN_IF_ERROR(BindSource(*graph, fields, *source));
    for (const auto& [score, line] : model.scores) {
      if (scores && score.type() == proto::Model::Score::binary_cross_entropy)
        RETURN_IF_ERROR(CheckFractions(score, *source));
    }
  }
  return absl::OkStatus();
}

}  // namespace lockstep
