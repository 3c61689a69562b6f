#include <algorithm>
#include <cmath>

#include "base/text.h"
#include "nn/layers/layers.h"

namespace lockstep {
namespace {

using Spec = proto::Model::Score;

// Inputs: prediction, target, and perhaps the terms' weights. Its tensors are the metric and then
// their count, so all its work is in Backward.
class ScoreLayer : public Layer {
 public:
  explicit ScoreLayer(const Score& one_sample) : score_(one_sample) {}

  Traits traits() const override { return {.index_input = TakesClasses(score_.kind) ? 1 : -1}; }
  void Forward(const Pass& /*pass*/) const override {}

  void Backward(const Pass& pass) const override {
    Score score = score_;
    score.rows *= pass.batch;
    score.prediction = pass.inputs[0];
    score.target = pass.inputs[1];
    if (pass.inputs.size() > 2) score.weights = pass.inputs[2];
    pass.kernels->SumScores(score, pass.tensor_sums[0], pass.input_gradients[0]);
    if (!score.weights) return;
    const DevicePtr count = pass.tensor_sums[1];
    pass.kernels->SumRows(pass.batch * score.terms_per_sample, 1, score.weights, count);
    pass.kernels->Scale(1, 1 / static_cast<float>(score.terms_per_sample), count, count);
  }

  static bool TakesClasses(Score::Kind kind) {
    return kind == Score::kCrossEntropy || kind == Score::kTopK;
  }

 private:
  const Score score_;
};

Score::Kind KindOf(const Spec& score, const Spec& loss) {
  switch (score.type()) {
    case Spec::cross_entropy:
      return Score::kCrossEntropy;
    case Spec::binary_cross_entropy:
      return Score::kBinaryCrossEntropy;
    case Spec::accuracy:
      return loss.type() == Spec::binary_cross_entropy ? Score::kBinaryAccuracy : Score::kTopK;
    case Spec::top_k:
      return Score::kTopK;
    case Spec::mse:
    case Spec::rmse:
      return Score::kSquaredError;
    default:
      return Score::kAbsoluteError;
  }
}

std::string MetricName(const Spec& score) {
  return score.type() == Spec::top_k ? absl::StrCat("top_k_accuracy_", score.k())
                                     : Spec::Type_Name(score.type());  // As in MXNet.
}

absl::Status CheckShapes(const Spec& score, const Spec& loss, const Value& prediction,
                         const Value& target) {
  const bool classes = ScoreLayer::TakesClasses(KindOf(score, loss));
  const bool fits =
      WithoutOnes(TargetShape(score, loss, prediction)) == WithoutOnes(target.shape) &&
      (!classes || !prediction.shape.empty());
  if (fits && !prediction.is_state) return absl::OkStatus();
  std::string expected = ShapeText(target.shape);
  const bool has_pixels = prediction.shape.size() > 1 &&
                          std::ranges::equal(std::span(prediction.shape).subspan(1), target.shape);
  if (classes && score.axis() == 0)
    expected.insert(1, target.shape.empty() ? "classes" : "classes, ");
  if (classes && score.axis() != 0)
    expected.insert(expected.size() - 1, target.shape.empty() ? "classes" : ", classes");
  return BadInput(
      ShapeError(prediction, absl::StrCat(expected, ", to go with ", Quoted(target.name), " ",
                                          ShapeText(target.shape)))
          .message(),
      prediction.is_state
          ? "; that is a recurrent state, so you probably want the layer's .sequence or .last"
      : classes && prediction.shape == target.shape ? "; labels are class numbers, not one-hot rows"
      : target.size() == 1 && prediction.shape.size() == 2 && prediction.channel_axis == kRowMajor
          ? "; one label for a sequence needs a model that reads a layer's .last, and a series has "
            "one for each step with --window_label=each"
      : classes && has_pixels ? "; for a class at each pixel, give `axis: 0`"
                              : "");
}

// The weight of a term, from its target. Nothing if all count alike.
absl::StatusOr<std::function<float(double)>> WeightsOf(const Spec& score, int64_t classes) {
  std::vector<double> weights(score.class_weights().begin(), score.class_weights().end());
  if (!weights.empty()) {
    if (score.type() != Spec::cross_entropy) return BadInput("class_weights are for cross_entropy");
    const double largest = std::ranges::max(weights);
    const auto is_fit = [](double weight) { return weight >= 0 && std::isfinite(weight); };
    if (std::ssize(weights) != classes || !std::ranges::all_of(weights, is_fit) || largest == 0)
      return BadInput("class_weights must be ", Count(classes, "number"),
                      " of 0 or more, one for each class, and not all 0");
    for (double& weight : weights) weight /= largest;
  } else if (!score.has_ignore()) {
    return nullptr;
  }
  // A file of float32 has only the nearest value to a fraction.
  return [weights, ignores = score.has_ignore(), ignored = score.ignore()](double target) {
    if (ignores &&
        (std::isnan(ignored) ? std::isnan(target)
                             : target == ignored || target == static_cast<float>(ignored)))
      return 0.0F;
    if (weights.empty()) return 1.0F;
    return target >= 0 && target < static_cast<double>(weights.size())
               ? static_cast<float>(weights[static_cast<size_t>(target)])
               : 0.0F;
  };
}

absl::StatusOr<std::vector<int>> AddMetrics(const Spec& score, const Spec& loss, bool has_count,
                                            GraphBuilder& builder) {
  proto::TensorSpec metric;
  metric.set_name(&score == &loss ? "loss" : MetricName(score));
  metric.set_report_root(score.type() == Spec::rmse);
  if (has_count) metric.set_has_count(true);
  const Score::Kind kind = KindOf(score, loss);
  if (score.target() == loss.target() && kind >= Score::kSquaredError)
    metric.set_unit_power(kind == Score::kSquaredError ? 2 : 1);
  std::vector<int> tensors;
  ASSIGN_OR_RETURN(tensors.emplace_back(), builder.AddMetric(metric));
  if (!has_count) return tensors;
  proto::TensorSpec count;
  count.set_name(metric.name() + ":count");
  ASSIGN_OR_RETURN(tensors.emplace_back(), builder.AddMetric(count));
  return tensors;
}

}  // namespace

Shape TargetShape(const Spec& score, const Spec& loss, const Value& prediction) {
  Shape shape = prediction.shape;
  if (ScoreLayer::TakesClasses(KindOf(score, loss)) && !shape.empty())
    shape.erase(shape.begin() + AxisOf(prediction, score.axis()).value_or(0));
  return shape;
}

absl::Status AddScore(const Spec& score, const Spec& loss, int prediction, int target,
                      GraphBuilder& builder) {
  const bool is_loss = &score == &loss;
  if (!score.has_type()) return BadInput("it needs a type");
  if (is_loss && score.type() > Spec::l1)
    return BadInput("a loss is cross_entropy, binary_cross_entropy, mse or l1");
  RETURN_IF_ERROR(CheckRange("k", score.k(), 1));
  const Value x = builder.value(prediction);
  if (score.has_axis()) RETURN_IF_ERROR(AxisOf(x, score.axis()).status());
  RETURN_IF_ERROR(CheckShapes(score, loss, x, builder.value(target)));
  if (builder.value(target).needs_gradient)
    return BadInput("its target must not depend on weights");
  Score sizes = {.kind = KindOf(score, loss),
                 .rows = 1,
                 .width = x.size(),
                 .k = score.type() == Spec::top_k ? score.k() : 1,
                 .terms_per_sample = x.size()};
  int layout = kRowMajor;
  if (ScoreLayer::TakesClasses(sizes.kind)) {
    const int axis = *AxisOf(x, score.axis());
    if (axis + 1 < std::ssize(x.shape)) layout = axis;
    sizes.width = x.shape[axis];
    sizes.rows = sizes.terms_per_sample = x.size() / sizes.width;
    RETURN_IF_ERROR(
        builder.UseAsIndices(target, sizes.width, "classes",
                             score.has_ignore() ? std::optional(score.ignore()) : std::nullopt));
  }
  ASSIGN_OR_RETURN(const std::function<float(double)> weigh, WeightsOf(score, sizes.width));
  ASSIGN_OR_RETURN(const std::vector<int> tensors,
                   AddMetrics(score, loss, /*has_count=*/weigh != nullptr, builder));
  std::vector<int> inputs;
  ASSIGN_OR_RETURN(inputs.emplace_back(), InLayout(prediction, layout, builder));
  ASSIGN_OR_RETURN(inputs.emplace_back(), InLayout(target, kRowMajor, builder));
  if (weigh) {
    ASSIGN_OR_RETURN(inputs.emplace_back(), builder.AddWeights(target, weigh, is_loss));
  }
  return builder.AddNode(std::make_shared<ScoreLayer>(sizes), inputs, tensors, {}).status();
}

}  // namespace lockstep
