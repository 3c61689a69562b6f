#include "nn/builder.h"

#include <algorithm>
#include <cmath>
#include <ranges>

#include "base/text.h"

namespace lockstep {
namespace {

absl::Status CheckSize(std::string_view what, const Shape& shape) {
  if (CheckedNumValues(shape, GraphBuilder::kMaxValues).value_or(0) > 0) return absl::OkStatus();
  return BadInput(what, " would have the shape ", ShapeText(shape), "; it must have from 1 to ",
                  GraphBuilder::kMaxValues, " values");
}

}  // namespace

void GraphBuilder::StartLayer(std::string name, std::string type, int line) {
  current_ = {.name = std::move(name), .type = std::move(type), .line = line};
}

void GraphBuilder::BeginStep(int64_t step) { step_ = step; }

void GraphBuilder::EndStep() {
  for (const std::string& name : std::exchange(names_of_step_, {})) names_.erase(name);
  step_.reset();
}

absl::StatusOr<int> GraphBuilder::AddWeights(int target, std::function<float(double)> weigh,
                                             bool of_loss) {
  const Value like = value(target);
  if (std::ranges::count(graph_.inputs, target, &GraphInput::value) == 0)
    return BadInput(Quoted(like.name), " must be an array of the data, to be ignored or weighed");
  const int id = static_cast<int>(graph_.values.size());
  graph_.values.push_back(like);
  graph_.inputs.push_back(
      {.name = like.name, .value = id, .weigh = std::move(weigh), .weighs_loss = of_loss});
  return id;
}

int GraphBuilder::AddInput(const std::string& name, Shape shape) {
  const int id = static_cast<int>(graph_.values.size());
  graph_.values.push_back({name, std::move(shape)});
  graph_.inputs.push_back({name, id});
  names_[name] = id;
  return id;
}

absl::Status GraphBuilder::Publish(int value, std::string_view ending) {
  const std::string name = absl::StrCat(current_.name, ending);
  if (absent_.contains(name) || !names_.emplace(name, value).second)
    return BadInput("the name ", Quoted(name), " is taken");
  if (step_) names_of_step_.push_back(name);
  if (graph_.values[value].name == current_.name) graph_.values[value].name = name;
  return absl::OkStatus();
}

absl::StatusOr<int> GraphBuilder::Find(const std::string& name) const {
  if (const auto entry = names_.find(name); entry != names_.end()) return entry->second;
  if (absent_.contains(name))
    return BadInput("the data has no array ", Quoted(name),
                    "; only an initial state can be optional");
  const auto names = std::views::keys(names_);
  return BadInput("there is no input or earlier layer ", Quoted(name),
                  Suggestion(name, std::vector(names.begin(), names.end())));
}

absl::StatusOr<int> GraphBuilder::AddTensor(std::string_view ending, const Shape& shape,
                                            proto::TensorSpec spec) {
  spec.set_name(absl::StrCat(current_.name, ".", ending));
  if (spec.kind() != proto::TensorSpec::TABLE) RETURN_IF_ERROR(CheckSize(spec.name(), shape));
  if (const auto [known, is_new] = tensor_ids_.emplace(spec.name(), graph_.tensors.size());
      !is_new) {
    if (step_ > 0) return known->second;
    return BadInput("another layer has the tensor ", Quoted(spec.name()));
  }
  for (const std::string& prefix : frozen_) {
    if (spec.name().starts_with(prefix)) spec.set_is_frozen(true);
  }
  spec.mutable_shape()->Assign(shape.begin(), shape.end());
  if (!spec.has_kind()) spec.set_kind(proto::TensorSpec::WEIGHT);
  *graph_.tensors.Add() = std::move(spec);
  return graph_.tensors.size() - 1;
}

absl::StatusOr<int> GraphBuilder::AddUniformWeight(std::string_view ending, const Shape& shape,
                                                   int64_t fan_in) {
  proto::TensorSpec spec;
  spec.set_uniform_bound(static_cast<float>(1 / std::sqrt(static_cast<double>(fan_in))));
  return AddTensor(ending, shape, spec);
}

absl::StatusOr<int> GraphBuilder::AddMetric(proto::TensorSpec spec) {
  if (!tensor_ids_.emplace(spec.name(), graph_.tensors.size()).second)
    return BadInput("the model has the metric ", spec.name(), " already");
  spec.set_kind(proto::TensorSpec::METRIC);
  *graph_.tensors.Add() = std::move(spec);
  return graph_.tensors.size() - 1;
}

absl::StatusOr<std::vector<int>> GraphBuilder::AddNode(std::shared_ptr<const Layer> layer,
                                                       std::vector<int> inputs,
                                                       std::vector<int> tensors,
                                                       std::vector<Value> outputs) {
  if (std::ssize(graph_.nodes) == kMaxNodes)
    return BadInput("the model has more than ", kMaxNodes, " operations");
  Node node = current_;
  const bool needs_gradient =
      std::ranges::any_of(tensors, [&](int id) { return !graph_.tensors[id].is_frozen(); }) ||
      std::ranges::any_of(inputs, [&](int id) { return graph_.values[id].needs_gradient; });
  for (Value& output : outputs) {
    RETURN_IF_ERROR(CheckSize("its output", output.shape));
    output.name = current_.name;
    output.needs_gradient = needs_gradient;
    node.outputs.push_back(static_cast<int>(graph_.values.size()));
    graph_.values.push_back(std::move(output));
  }
  node.layer = std::move(layer);
  node.inputs = std::move(inputs);
  node.tensors = std::move(tensors);
  return graph_.nodes.emplace_back(std::move(node)).outputs;
}

absl::StatusOr<int> GraphBuilder::AddNodeWithOutput(std::shared_ptr<const Layer> layer,
                                                    std::vector<int> inputs,
                                                    std::vector<int> tensors, Shape shape,
                                                    int channel_axis) {
  ASSIGN_OR_RETURN(const std::vector<int> outputs,
                   AddNode(std::move(layer), std::move(inputs), std::move(tensors),
                           {{.shape = std::move(shape), .channel_axis = channel_axis}}));
  return outputs[0];
}

absl::Status GraphBuilder::UseAsIndices(int value, int64_t limit, std::string meaning,
                                        std::optional<double> ignored) {
  const auto input = std::ranges::find(graph_.inputs, value, &GraphInput::value);
  if (input == graph_.inputs.end())
    return BadInput(Quoted(graph_.values[value].name),
                    " must be an array of the data, with whole numbers");
  const bool ignores_alike = input->ignored == ignored || (std::isnan(input->ignored.value_or(0)) &&
                                                           std::isnan(ignored.value_or(0)));
  input->ignored = input->index_limit == 0 || ignores_alike ? ignored : std::nullopt;
  if (input->index_limit == 0 || limit < input->index_limit) {
    input->index_limit = limit;
    input->index_meaning = std::move(meaning);
  }
  return absl::OkStatus();
}

absl::Status CheckRange(std::string_view what, int64_t value, int64_t lowest, int64_t highest) {
  if (value >= lowest && value <= highest) return absl::OkStatus();
  return BadInput(what, " must be from ", lowest, " to ", highest, ", not ", value);
}

absl::StatusOr<int> AxisOf(const Value& value, int64_t axis) {
  const int64_t rank = std::ssize(value.shape);
  if (axis >= -rank && axis < rank) return static_cast<int>(axis < 0 ? axis + rank : axis);
  return BadInput(Quoted(value.name), " has the shape ", ShapeText(value.shape),
                  ", and so no axis ", axis);
}

absl::Status ShapeError(const Value& value, std::string_view expected) {
  return BadInput("expected ", Quoted(value.name), " to have the shape ", expected, ", found ",
                  ShapeText(value.shape));
}

}  // namespace lockstep
