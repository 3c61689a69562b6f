#include "engine/statistics.h"

#include <cmath>

#include "absl/strings/str_format.h"
#include "base/text.h"
#include "data/augment.h"

namespace lockstep {
namespace {

using Score = proto::Model::Score;

constexpr int64_t kSamples = 100;  // That a warning goes by.

// One of the graph's inputs, in the training data, or where there is none in the other.
struct Array {
  static std::optional<Array> Find(const Problem& problem, std::string_view name) {
    const std::vector<GraphInput>& inputs = problem.graph->inputs;
    const auto input = std::ranges::find(inputs, name, &GraphInput::name);
    if (input == inputs.end()) return std::nullopt;
    const Source& source = problem.train.dataset ? problem.train : problem.val;
    Array array = {*source.dataset, source.columns[input - inputs.begin()]};
    for (const GraphInput& other : inputs) {
      if (other.name == name && other.weighs_loss) array.weigh = other.weigh;
    }
    return array;
  }

  Dataset::Field field() const { return dataset.fields()[column.field]; }

  const Dataset& dataset;
  Loader::Column column;
  std::function<float(double)> weigh;
  std::optional<int> lengths_field;  // If its first axis is padded.
};

bool HoldsPixels(const proto::Job& job, const Array& data) {
  return data.field().byte_scaling || ChangesPixels(job) || !job.image_shape().empty();
}

std::optional<int> LengthsFieldOf(const Problem& problem, const Array& data) {
  const Shape shape = data.field().shape;
  for (const auto& [layer, line] : problem.model.layers) {
    const std::optional<Array> lengths =
        Array::Find(problem, absl::StrCat(layer.lstm().lengths(), layer.gru().lengths(),
                                          layer.conv_lstm().lengths(), layer.cell().lengths()));
    if (lengths && !shape.empty() && lengths->column.index_limit == shape[0] + 1)
      return lengths->column.field;
  }
  return std::nullopt;
}

// The features unless they are ids or pixels, and a regression's label.
std::vector<Array> ArraysToScale(const proto::Job& job, const Problem& problem) {
  std::vector<Array> arrays;
  if (auto data = Array::Find(problem, kDataField);
      data && data->column.index_limit == 0 && !HoldsPixels(job, *data)) {
    data->lengths_field = LengthsFieldOf(problem, *data);
    arrays.push_back(*std::move(data));
  }
  const Score& loss = problem.model.scores[0].message;
  if (auto label = Array::Find(problem, loss.target());
      label && loss.target() != kDataField && IsRegression(loss))
    arrays.push_back(*std::move(label));
  return arrays;
}

// By Welford's method, over every `stride`th sample.
absl::Status Measure(const Array& array, int64_t stride, proto::Field& field) {
  const Dataset::Field info = array.field();
  const bool has_features =
      info.name == kDataField && !info.shape.empty() && info.shape.size() <= 2;
  const bool has_only_steps = array.lengths_field && info.shape.size() == 1;
  const int64_t width = has_features && !has_only_steps ? info.shape.back() : 1;
  std::vector<double> means(width);
  std::vector<double> squares(width);
  std::vector<double> values(array.column.values);
  int64_t count = 0;
  for (int64_t sample = 0; sample < array.dataset.size(); sample += stride) {
    RETURN_IF_ERROR(array.dataset.ReadExact(sample, array.column.field, values));
    int64_t end = std::ssize(values);
    if (double length = 0; array.lengths_field) {
      RETURN_IF_ERROR(array.dataset.ReadExact(sample, *array.lengths_field, {&length, 1}));
      end = std::min(end, end / info.shape[0] * static_cast<int64_t>(length));
    }
    for (int64_t i = 0; i < end; ++i) {
      if (array.weigh && array.weigh(values[i]) == 0) continue;
      if (i % width == 0) ++count;
      const double step = values[i] - means[i % width];
      means[i % width] += step / static_cast<double>(count);
      squares[i % width] += step * (values[i] - means[i % width]);
      if (!std::isfinite(squares[i % width]))
        return BadInput(array.dataset.Locate(sample), " has ", NumberText(values[i]), " in its ",
                        info.name, ", which --standardize cannot scale");
    }
  }
  field.set_measured(count);
  field.mutable_mean()->Assign(means.begin(), means.end());
  for (const double square : squares)
    field.add_deviation(std::sqrt(square / static_cast<double>(std::max<int64_t>(1, count))));
  return absl::OkStatus();
}

// Otherwise a score would compare scaled numbers with others.
absl::Status CheckScoresKeepUnits(const Problem& problem) {
  const Score& loss = problem.model.scores[0].message;
  for (const auto& [score, line] : problem.model.scores) {
    const bool is_error = score.type() == Score::mse || score.type() == Score::l1 ||
                          score.type() == Score::mae || score.type() == Score::rmse;
    if (score.target() == kDataField)
      return BadInput("--standardize cannot scale features that are also the model's target");
    if (IsRegression(loss) && (score.target() != loss.target() || !is_error))
      return BadInput(problem.model.Where(line),
                      ": with --standardize, a regression's metrics must "
                      "be errors against the loss's target");
  }
  return absl::OkStatus();
}

absl::Status CountClasses(const Array& label, proto::Field& field) {
  constexpr int64_t kMostClasses = 100'000;
  const int64_t classes = label.column.index_limit;
  if (label.column.values != 1 || classes == 0 || classes > kMostClasses) return absl::OkStatus();
  field.mutable_class_samples()->Resize(static_cast<int>(classes), 0);
  for (int64_t sample = 0; sample < label.dataset.size(); ++sample) {
    double value = 0;
    RETURN_IF_ERROR(label.dataset.ReadExact(sample, label.column.field, {&value, 1}));
    if (value >= 0 && value < static_cast<double>(classes) && value != label.column.ignored)
      ++(*field.mutable_class_samples())[static_cast<int>(value)];
  }
  return absl::OkStatus();
}

// Two words are 0 and 1, but the alphabet's order of more would mean nothing.
absl::Status CheckLabelIsNumber(const Score& loss, const Array& label) {
  const std::vector<std::string> names = label.field().names;
  if (!IsRegression(loss) || loss.target() == kDataField || names.size() <= 2)
    return absl::OkStatus();
  return BadInput("from ", label.dataset.Locate(0), " on, the labels are words such as ",
                  Quoted(names[0]), ", but the loss ", Score::Type_Name(loss.type()),
                  " needs numbers; write them as plain numbers, or use cross_entropy for classes");
}

absl::Status CheckSomeLabelCounts(const Array& label) {
  if (!label.weigh || label.dataset.size() == 0) return absl::OkStatus();
  std::vector<double> values(label.column.values);
  for (int64_t sample = 0; sample < label.dataset.size(); ++sample) {
    RETURN_IF_ERROR(label.dataset.ReadExact(sample, label.column.field, values));
    if (std::ranges::any_of(values, [&](double value) { return label.weigh(value) > 0; }))
      return absl::OkStatus();
  }
  return BadInput("from ", label.dataset.Locate(0),
                  " on, no label counts: the loss ignores them all, or weighs them 0");
}

std::string FeatureName(const Dataset::Field& field, int feature) {
  const bool is_column = field.name == kDataField && feature < std::ssize(field.names);
  return is_column ? "the column " + Quoted(field.names[feature]) : "the " + field.name;
}

}  // namespace

absl::StatusOr<Fields> MeasureFields(const proto::Job& job, const Problem& problem) {
  Fields fields = problem.train.fields();
  if (const auto label = Array::Find(problem, problem.model.scores[0].message.target());
      label && !job.benchmark()) {
    RETURN_IF_ERROR(CheckLabelIsNumber(problem.model.scores[0].message, *label));
    RETURN_IF_ERROR(CheckSomeLabelCounts(*label));
    RETURN_IF_ERROR(CountClasses(*label, fields[label->column.field]));
  }
  if (!job.standardize()) return fields;
  const std::vector<Array> arrays = ArraysToScale(job, problem);
  RETURN_IF_ERROR(CheckScoresKeepUnits(problem));
  if (arrays.empty())
    return BadInput(
        "--standardize finds no features or label to scale; for images, give --rgb_mean and "
        "--rgb_std");
  for (const Array& array : arrays)
    RETURN_IF_ERROR(Measure(array, /*stride=*/1, fields[array.column.field]));
  return fields;
}

absl::Status CheckMapsStay(const proto::Job& job, const Problem& problem) {
  const bool moves_pixels = job.resize() > 0 || job.random_crop() || job.random_mirror() ||
                            job.random_resized_crop() || job.min_random_scale() != 1 ||
                            job.max_random_scale() != 1 || job.max_random_aspect_ratio() > 0 ||
                            job.max_random_rotate_angle() > 0 || job.max_random_shear_ratio() > 0;
  const std::optional<Array> data = Array::Find(problem, kDataField);
  if (!moves_pixels || !data) return absl::OkStatus();
  const Shape image = data->field().shape;
  for (const GraphInput& input : problem.graph->inputs) {
    const Shape map = Array::Find(problem, input.name)->field().shape;
    if (input.name == kDataField || map.size() < 2 || map.back() == 1) continue;
    // A label may be coarser than the image, by one factor for both axes.
    const bool is_label = input.name == problem.model.scores[0].message.target();
    const bool has_class_per_pixel = is_label && problem.model.scores[0].message.has_axis();
    if (has_class_per_pixel || (map.end()[-2] * image.back() == map.back() * image.end()[-2] &&
                                (is_label || map.back() == image.back())))
      return BadInput("the ", input.name, " ", ShapeText(map),
                      " is a map of the image, but --resize and random crops, flips and warps "
                      "move only the image; leave those flags out");
  }
  return absl::OkStatus();
}

std::vector<std::string> FindUnusedInputs(const Problem& problem) {
  std::vector<std::string> warnings;
  for (const auto& [input, line] : problem.model.inputs) {
    if (!input.optional() && !Array::Find(problem, input.name()))
      warnings.push_back(absl::StrCat("warning: ", problem.model.Where(line),
                                      ": no layer reads the input ", Quoted(input.name())));
  }
  return warnings;
}

std::optional<std::string> FindUnscaled(const proto::Job& job, const Problem& problem) {
  constexpr double kLargest = 100;
  if (job.standardize() || job.benchmark()) return std::nullopt;
  for (const Array& array : ArraysToScale(job, problem)) {
    proto::Field found;
    // Training itself reports values that are not finite.
    if (!Measure(array, CeilDiv(array.dataset.size(), kSamples), found).ok()) continue;
    const Dataset::Field field = array.field();
    for (int i = 0; i < found.mean_size(); ++i) {
      const double size = std::hypot(found.mean(i), found.deviation(i));
      if (size <= kLargest) continue;
      return absl::StrFormat(
          "warning: %s has numbers of about %.0f, but models learn from numbers near 1; give "
          "--standardize",
          FeatureName(field, i), size);
    }
  }
  return std::nullopt;
}

std::optional<std::string> FindFarFromTraining(const proto::Job& job, const Problem& problem) {
  constexpr double kMostDeviations = 6;
  for (const Array& array : ArraysToScale(job, problem)) {
    const Loader::Column& trained = array.column;
    proto::Field found;
    if (trained.mean.empty() ||
        !Measure(array, CeilDiv(array.dataset.size(), kSamples), found).ok() ||
        found.measured() == 0)
      continue;
    for (int i = 0; i < std::min<int64_t>(found.mean_size(), std::ssize(trained.mean)); ++i) {
      // A 1 among mostly 0 is far from their mean, and yet usual.
      if (found.mean(i) <= 1 && found.mean(i) >= 0 && std::abs(trained.mean[i]) <= 1) continue;
      if (std::abs(found.mean(i) - trained.mean[i]) <= kMostDeviations * trained.deviation[i])
        continue;
      return absl::StrFormat(
          "%s has numbers of about %g, where training had %g with a deviation of %g",
          FeatureName(array.field(), i), found.mean(i), trained.mean[i], trained.deviation[i]);
    }
  }
  return std::nullopt;
}

}  // namespace lockstep
