#include "nn/build.h"

#include <algorithm>
#include <ranges>

#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "base/text.h"
#include "nn/builder.h"
#include "nn/finish.h"
#include "nn/layers/layers.h"

namespace lockstep {
namespace {

using proto::Model;

bool Matches(const Shape& pattern, const Shape& shape) {
  return std::ranges::equal(
      pattern, shape, [](int64_t wanted, int64_t size) { return wanted == -1 || wanted == size; });
}

// The shape that the model takes `found` as. People leave out an axis of size 1, or put it
// elsewhere.
absl::StatusOr<Shape> Fit(const Model::Input& input, const Shape& found) {
  std::vector<Shape> patterns;
  if (!input.shape().empty()) patterns.emplace_back(input.shape().begin(), input.shape().end());
  for (const auto& also : input.also())
    patterns.emplace_back(also.shape().begin(), also.shape().end());
  if (patterns.empty() ||
      std::ranges::any_of(patterns, [&](const Shape& pattern) { return Matches(pattern, found); }))
    return found;
  for (const Shape& pattern : patterns) {
    if (WithoutOnes(pattern) == WithoutOnes(found)) return pattern;
    const auto one = std::ranges::find(pattern, 1);
    if (one == pattern.end() || pattern.size() != found.size() + 1) continue;
    Shape widened = found;
    widened.insert(widened.begin() + (one - pattern.begin()), 1);
    if (Matches(pattern, widened)) return widened;
  }
  const std::string expected =
      absl::StrJoin(patterns, " or ", [](std::string* out, const Shape& pattern) {
        *out += absl::StrReplaceAll(ShapeText(pattern), {{"-1", "any"}});
      });
  return BadInput("the samples of ", Quoted(input.name()), " do not fit the model: expected shape ",
                  expected, ", found ", ShapeText(found));
}

absl::Status MissingArray(const std::string& name, const DataShapes& data) {
  return BadInput("the model needs the array ", Quoted(name), ", but the data has only ",
                  absl::StrJoin(std::views::keys(data), ", "));
}

absl::Status AddInput(const Model::Input& input, const BuildOptions& options,
                      GraphBuilder& builder) {
  if (input.name().empty() || builder.Has(input.name()))
    return BadInput("each input needs a name of its own");
  Shape shape(input.shape().begin(), input.shape().end());
  if (const auto array = options.data.find(input.name()); array != options.data.end()) {
    ASSIGN_OR_RETURN(shape, Fit(input, array->second));
  } else if (input.optional() || (!options.scores && input.name() == "label")) {
    builder.AddAbsentInput(input.name());
    return absl::OkStatus();
  } else if (!options.invent_missing) {
    return MissingArray(input.name(), options.data);
  }
  if (CheckedNumValues(shape, GraphBuilder::kMaxValues).value_or(0) == 0) {
    return BadInput(
        "the input ", Quoted(input.name()), " cannot have the shape ", ShapeText(shape),
        options.data.contains(input.name()) ? "" : " without data to take its sizes from");
  }
  builder.AddInput(input.name(), shape);
  return absl::OkStatus();
}

absl::StatusOr<int> AddWithOneInput(const proto::Layer& layer, int input, GraphBuilder& builder) {
  switch (layer.type_case()) {
    case proto::Layer::kConv:
      return AddConv(layer.conv(), input, builder);
    case proto::Layer::kDense:
      return AddDense(layer.dense(), input, builder);
    case proto::Layer::kMaxPool:
      return AddPool(PoolSpec::kMax, layer.max_pool(), input, builder);
    case proto::Layer::kAveragePool:
      return AddPool(PoolSpec::kAverage, layer.average_pool(), input, builder);
    case proto::Layer::kGlobalMaxPool:
      return AddGlobalPool(PoolSpec::kMax, input, builder);
    case proto::Layer::kGlobalAveragePool:
      return AddGlobalPool(PoolSpec::kAverage, input, builder);
    case proto::Layer::kBatchNorm:
      return AddBatchNorm(layer.batch_norm(), input, builder);
    case proto::Layer::kLayerNorm:
      return AddLayerNorm(layer.layer_norm(), input, builder);
    case proto::Layer::kDropout:
      return AddDropout(layer.dropout(), input, builder);
    case proto::Layer::kRelu:
      return AddActivation(Activation::kRelu, input, builder);
    case proto::Layer::kTanh:
      return AddActivation(Activation::kTanh, input, builder);
    case proto::Layer::kSigmoid:
      return AddActivation(Activation::kSigmoid, input, builder);
    case proto::Layer::kGelu:
      return AddActivation(Activation::kGelu, input, builder);
    case proto::Layer::kSilu:
      return AddActivation(Activation::kSilu, input, builder);
    case proto::Layer::kRelu6:
      return AddActivation(Activation::kRelu6, input, builder);
    case proto::Layer::kHardswish:
      return AddActivation(Activation::kHardswish, input, builder);
    case proto::Layer::kHardsigmoid:
      return AddActivation(Activation::kHardsigmoid, input, builder);
    case proto::Layer::kSoftmax:
      return AddSoftmax(layer.softmax(), input, builder);
    case proto::Layer::kSlice:
      return AddSlice(layer.slice(), input, builder);
    case proto::Layer::kGroupNorm:
      return AddGroupNorm(layer.group_norm(), input, builder);
    case proto::Layer::kUpsample:
      return AddUpsample(layer.upsample(), input, builder);
    case proto::Layer::kTransposedConv:
      return AddTransposedConv(layer.transposed_conv(), input, builder);
    case proto::Layer::kParameter:
      return AddParameter(layer.parameter(), builder);
    case proto::Layer::kReshape:
      return AddReshape({layer.reshape().shape().begin(), layer.reshape().shape().end()}, input,
                        builder);
    case proto::Layer::kFlatten:
      return AddReshape({-1}, input, builder);
    case proto::Layer::kEmbedding:
      return AddEmbedding(layer.embedding(), input, builder);
    case proto::Layer::kLstm:
      return AddRecurrent(CellStep::kLstm, layer.lstm(), input, builder);
    case proto::Layer::kGru:
      return AddRecurrent(CellStep::kGru, layer.gru(), input, builder);
    case proto::Layer::kConvLstm:
      return AddConvLstm(layer.conv_lstm(), input, builder);
    default:
      return Failure("the layer was not expanded");
  }
}

class LayerAdder {
 public:
  LayerAdder(const ModelFile& file, GraphBuilder& builder) : file_(file), builder_(builder) {}

  absl::Status AddAll(const std::vector<Located<proto::Layer>>& layers) {
    for (const auto& [layer, line] : layers) {
      Start(layer, line);
      absl::Status status = Add(layer, line);
      if (status.ok()) continue;
      // The innermost layer is the one to look at.
      if (std::exchange(is_located_, true)) return status;
      return InContext(absl::StrCat(file_.Where(line), ", layer ", layer.name()), status);
    }
    return absl::OkStatus();
  }

 private:
  void Start(const proto::Layer& layer, int line) {
    builder_.StartLayer(
        layer.name(),
        std::string(proto::Layer::descriptor()->FindFieldByNumber(layer.type_case())->name()),
        line);
  }

  absl::Status Add(const proto::Layer& layer, int line) {
    std::vector<int> inputs;
    for (const std::string& name : layer.input()) {
      ASSIGN_OR_RETURN(inputs.emplace_back(), builder_.Find(name));
    }
    const bool joins = layer.has_add() || layer.has_multiply() || layer.has_concat();
    if (joins != (inputs.size() > 1) && !layer.has_cell())
      return BadInput("it takes ", joins ? "two inputs or more" : "one input", ", not ",
                      inputs.size());
    ASSIGN_OR_RETURN(const int output,
                     layer.has_add()        ? AddSum(inputs, builder_)
                     : layer.has_multiply() ? AddProduct(inputs, builder_)
                     : layer.has_concat()   ? AddConcat(layer.concat().axis(), inputs, builder_)
                     : layer.has_cell()     ? AddCell(layer, line, inputs[0])
                                            : AddWithOneInput(layer, inputs[0], builder_));
    return builder_.Publish(output);
  }

  absl::StatusOr<int> AddCell(const proto::Layer& layer, int line, int input) {
    const ModelFile::CellBlock& block = file_.cells.at(layer.name());
    const auto add_block = [&]() -> absl::StatusOr<int> {
      RETURN_IF_ERROR(AddAll(block.layers));
      Start(layer, line);
      return builder_.Find(block.output);
    };
    return AddUserCell(layer.cell(), input, add_block, builder_);
  }

  const ModelFile& file_;
  GraphBuilder& builder_;
  bool is_located_ = false;
};

absl::Status AddScoreOf(const Model::Score& score, const ModelFile& file,
                        const BuildOptions& options, GraphBuilder& builder) {
  const Model::Score& loss = file.scores[0].message;
  for (const auto& [layer, line] : file.layers) {
    if (layer.name() == score.input() && layer.has_softmax() &&
        score.type() == Model::Score::cross_entropy)
      return BadInput("cross_entropy has a softmax of its own; give it the `input` ",
                      Quoted(layer.input(0)));
  }
  ASSIGN_OR_RETURN(const int prediction, builder.Find(score.input()));
  if (!builder.Has(score.target())) {  // A target needs no `input` of its own.
    const auto array = options.data.find(score.target());
    if (array == options.data.end() && !options.invent_missing)
      return MissingArray(score.target(), options.data);
    builder.AddInput(score.target(), array != options.data.end()
                                         ? array->second
                                         : TargetShape(score, loss, builder.value(prediction)));
  }
  return AddScore(score, loss, prediction, *builder.Find(score.target()), builder);
}

absl::Status CheckFrozen(const std::vector<std::string>& prefixes, const Graph& graph) {
  if (prefixes.empty()) return absl::OkStatus();
  std::vector<std::string> layers;
  for (const Node& node : graph.nodes) {
    if (!node.tensors.empty() && !node.outputs.empty() &&
        std::ranges::count(layers, node.name) == 0)
      layers.push_back(node.name);
  }
  for (const std::string& prefix : prefixes) {
    if (std::ranges::none_of(graph.tensors, [&](const proto::TensorSpec& tensor) {
          return tensor.is_frozen() && tensor.name().starts_with(prefix);
        }))
      return BadInput("--freeze: no tensor's name begins with ", Quoted(prefix),
                      Suggestion(prefix, layers));
  }
  const auto is_trained = [](const proto::TensorSpec& tensor) {
    return tensor.kind() >= proto::TensorSpec::WEIGHT && !tensor.is_frozen();
  };
  if (std::ranges::any_of(graph.tensors, is_trained)) return absl::OkStatus();
  return BadInput("--freeze leaves no weight to train");
}

}  // namespace

absl::StatusOr<Graph> BuildGraph(const ModelFile& file, const BuildOptions& options) {
  GraphBuilder builder(options.frozen);
  for (const auto& [input, line] : file.inputs)
    RETURN_IF_ERROR(InContext(file.Where(line), AddInput(input, options, builder)));
  RETURN_IF_ERROR(LayerAdder(file, builder).AddAll(file.layers));
  std::vector<int> outputs;
  for (const auto& [name, line] : file.outputs) {
    builder.StartLayer(name, "output", line);
    ASSIGN_OR_RETURN(const int value, InContext(file.Where(line), builder.Find(name)));
    ASSIGN_OR_RETURN(outputs.emplace_back(), InLayout(value, kRowMajor, builder));
  }
  for (const auto& [score, line] :
       std::span(file.scores).first(options.scores ? file.scores.size() : 0)) {
    const proto::Model::Score& loss = file.scores[0].message;
    const std::string role = &score == &loss ? "loss" : "metric";
    builder.StartLayer(role, Model::Score::Type_Name(score.type()), line);
    RETURN_IF_ERROR(InContext(absl::StrCat(file.Where(line), ", ", role),
                              AddScoreOf(score, file, options, builder)));
  }
  Graph graph = std::move(builder).Take();
  graph.name = file.name;
  graph.outputs = std::move(outputs);
  RETURN_IF_ERROR(FinishGraph(file, options.scores, graph));
  RETURN_IF_ERROR(CheckFrozen(options.frozen, graph));
  return graph;
}

}  // namespace lockstep
