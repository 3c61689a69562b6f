#include "base/text.h"
#include "nn/layers/layers.h"

namespace lockstep {
namespace {

using Spec = proto::Model::Score;

// Inputs: prediction, target. Its one tensor is the metric, so all its work is in Backward.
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
    pass.kernels->SumScores(score, pass.tensor_sums[0], pass.input_gradients[0]);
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
  if (classes) expected.insert(expected.size() - 1, target.shape.empty() ? "classes" : ", classes");
  return BadInput(
      ShapeError(prediction, absl::StrCat(expected, ", to go with ", Quoted(target.name), " ",
                                          ShapeText(target.shape)))
          .message(),
      prediction.is_state
          ? "; that is a recurrent state, so you probably want the layer's .sequence or .last"
      : classes && prediction.shape == target.shape ? "; labels are class numbers, not one-hot rows"
                                                    : "");
}

}  // namespace

Shape TargetShape(const Spec& score, const Spec& loss, const Value& prediction) {
  Shape shape = prediction.shape;
  if (ScoreLayer::TakesClasses(KindOf(score, loss)) && !shape.empty()) shape.pop_back();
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
  RETURN_IF_ERROR(CheckShapes(score, loss, x, builder.value(target)));
  if (builder.value(target).needs_gradient)
    return BadInput("its target must not depend on weights");
  Score sizes = {.kind = KindOf(score, loss),
                 .rows = 1,
                 .width = x.size(),
                 .k = score.type() == Spec::top_k ? score.k() : 1,
                 .terms_per_sample = x.size()};
  if (ScoreLayer::TakesClasses(sizes.kind)) {
    sizes.width = x.shape.back();
    sizes.rows = sizes.terms_per_sample = x.size() / sizes.width;
    RETURN_IF_ERROR(builder.UseAsIndices(target, sizes.width, "classes"));
  }
  proto::TensorSpec metric;
  metric.set_name(is_loss ? "loss" : MetricName(score));
  metric.set_report_root(score.type() == Spec::rmse);
  ASSIGN_OR_RETURN(const int tensor, builder.AddMetric(metric));
  ASSIGN_OR_RETURN(prediction, InLayout(prediction, kRowMajor, builder));
  ASSIGN_OR_RETURN(target, InLayout(target, kRowMajor, builder));
  return builder.AddNode(std::make_shared<ScoreLayer>(sizes), {prediction, target}, {tensor}, {})
      .status();
}

}  // namespace lockstep
