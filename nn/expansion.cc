#include "nn/expansion.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "base/text.h"

namespace lockstep {
namespace {

using Field = google::protobuf::FieldDescriptor;
using Layers = google::protobuf::RepeatedPtrField<proto::Layer>;

constexpr int kMaxBlockDepth = 16;
constexpr int kMaxLayers = 20'000;
constexpr size_t kMaxNameBytes = 500;
constexpr size_t kMaxExpandedBytes = 64 << 20;

// The layers of the model, or of one copy of a block.
struct Scope {
  // A layer's short name gives its full one. A named output, such as "lstm.last", keeps its ending.
  // Anything else is left for the model's inputs.
  std::string Resolve(const std::string& name) const {
    if (const auto known = names.find(name); known != names.end()) return known->second;
    const size_t dot = name.rfind('.');
    const auto layer = dot == std::string::npos ? names.end() : names.find(name.substr(0, dot));
    return layer != names.end() ? layer->second + name.substr(dot) : name;
  }

  std::string prefix;
  Variables variables;
  std::map<std::string, std::string> names;
  std::string last;  // The value that the next layer takes by default.
  int depth = 0;
};

const Field* TypeOf(const proto::Layer& layer) {
  return proto::Layer::descriptor()->FindFieldByNumber(layer.type_case());
}

absl::Status SetOption(const std::string& name, double value, std::string_view type,
                       google::protobuf::Message& options) {
  const auto& access = *options.GetReflection();
  std::vector<std::string> numeric;
  for (int i = 0; i < options.GetDescriptor()->field_count(); ++i) {
    const Field* field = options.GetDescriptor()->field(i);
    if (field->cpp_type() == Field::CPPTYPE_STRING || field->cpp_type() == Field::CPPTYPE_ENUM ||
        field->cpp_type() == Field::CPPTYPE_MESSAGE)
      continue;
    numeric.emplace_back(field->name());
    if (field->name() != name) continue;
    if (field->cpp_type() == Field::CPPTYPE_DOUBLE) {
      access.SetDouble(&options, field, value);
    } else if (field->cpp_type() == Field::CPPTYPE_BOOL) {
      access.SetBool(&options, field, value != 0);
    } else if (value != std::trunc(value) || std::abs(value) > 1e15) {
      return BadInput(name, " must be a whole number, not ", NumberText(value));
    } else if (field->is_repeated()) {
      access.AddInt64(&options, field, static_cast<int64_t>(value));
    } else {
      access.SetInt64(&options, field, static_cast<int64_t>(value));
    }
    return absl::OkStatus();
  }
  return BadInput(type, " has no number ", Quoted(name), " to set", Suggestion(name, numeric));
}

absl::Status SetOptions(const google::protobuf::RepeatedPtrField<std::string>& assignments,
                        const Variables& variables, std::string_view type,
                        google::protobuf::Message& options) {
  for (const std::string& assignment : assignments) {
    ASSIGN_OR_RETURN(const auto setting, EvaluateAssignment(assignment, variables));
    RETURN_IF_ERROR(SetOption(setting.first, setting.second, type, options));
  }
  return absl::OkStatus();
}

// Their state belongs to a batch or to a whole sequence, or they read the data.
bool CannotBeInCell(const proto::Layer& layer) {
  return layer.has_batch_norm() || layer.has_embedding() || layer.has_lstm() || layer.has_gru() ||
         layer.has_conv_lstm() || layer.has_cell();
}

template <typename Options>
void ResolveStates(const Scope& scope, Options& options) {
  if (options.has_lengths()) options.set_lengths(scope.Resolve(options.lengths()));
  if (options.has_h0()) options.set_h0(scope.Resolve(options.h0()));
  if (options.has_c0()) options.set_c0(scope.Resolve(options.c0()));
}

class Expander {
 public:
  Expander(const proto::Model& model, const LineFinder& lines, ModelFile& file)
      : model_(model), lines_(lines), file_(file) {}

  absl::Status ExpandAll(const Layers& layers, const LineFinder& lines, Scope& scope) {
    for (int i = 0; i < layers.size(); ++i) {
      const int line = lines.Of("layer", i);
      const absl::Status status = ExpandOne(layers[i], line, scope);
      // The innermost layer is the one to look at.
      if (!status.ok())
        return std::exchange(located_, true) ? status : InContext(file_.Where(line), status);
    }
    return absl::OkStatus();
  }

 private:
  absl::Status ExpandOne(proto::Layer layer, int line, Scope& scope) {
    expanded_bytes_ += layer.ByteSizeLong() + (scope.prefix.size() + 1) * (layer.input_size() + 1) +
                       32 * scope.variables.size();
    if (++expanded_ > kMaxLayers || expanded_bytes_ > kMaxExpandedBytes) {
      return BadInput("the model expands past the limit of ", kMaxLayers, " layers, or of ",
                      BytesText(kMaxExpandedBytes));
    }
    if (TypeOf(layer) == nullptr) return BadInput("the layer has no type, such as `relu {}`");
    const std::string name = layer.has_name() ? layer.name() : FreeName(layer, scope);
    RETURN_IF_ERROR(CheckName(scope.prefix + name));
    if (scope.names.contains(name)) return BadInput("the name ", Quoted(name), " is taken");
    if (layer.input().empty()) {
      layer.add_input(scope.last);
    } else {
      for (std::string& input : *layer.mutable_input()) input = scope.Resolve(input);
    }
    double wanted = 1;
    if (layer.has_when()) {
      ASSIGN_OR_RETURN(wanted, Evaluate(layer.when(), scope.variables));
    }
    if (wanted == 0) {
      scope.last = layer.input(0);
    } else if (layer.has_use()) {
      ASSIGN_OR_RETURN(scope.last, ExpandUse(layer, name, scope));
    } else {
      scope.last = scope.prefix + name;
      layer.set_name(scope.last);
      RETURN_IF_ERROR(Emit(std::move(layer), line, scope));
    }
    scope.names[name] = scope.last;
    return absl::OkStatus();
  }

  static absl::Status CheckName(const std::string& name) {
    const auto allowed = [](char c) {
      return absl::ascii_isalnum(c) || absl::StrContains("_.-/", c) ||
             static_cast<signed char>(c) < 0;
    };
    if (!name.empty() && name.size() <= kMaxNameBytes && std::ranges::all_of(name, allowed))
      return absl::OkStatus();
    return BadInput("a name is 1 to ", kMaxNameBytes, " letters, digits and _ . - /, not ",
                    Quoted(name));
  }

  // "relu_3" for a scope's third name. It does not look like the names that people choose.
  static std::string FreeName(const proto::Layer& layer, const Scope& scope) {
    return absl::StrCat(layer.has_use() ? layer.use().block() : TypeOf(layer)->name(), "_",
                        scope.names.size());
  }

  absl::Status Emit(proto::Layer layer, int line, const Scope& scope) {
    if (layers_ != &file_.layers && CannotBeInCell(layer))
      return BadInput("a cell's block cannot have a layer of the type ", TypeOf(layer)->name());
    RETURN_IF_ERROR(
        layer.has_cell()
            ? ExpandCell(layer, scope)
            : SetOptions(layer.set(), scope.variables, TypeOf(layer)->name(),
                         *proto::Layer::GetReflection()->MutableMessage(&layer, TypeOf(layer))));
    layer.clear_set();
    layer.clear_when();
    if (layer.has_lstm()) ResolveStates(scope, *layer.mutable_lstm());
    if (layer.has_gru()) ResolveStates(scope, *layer.mutable_gru());
    if (layer.has_conv_lstm()) ResolveStates(scope, *layer.mutable_conv_lstm());
    layers_->push_back({std::move(layer), line});
    return absl::OkStatus();
  }

  // The scope of a block that `layer` uses, with its variables and its further inputs.
  static absl::StatusOr<Scope> ScopeFor(const proto::Layer& layer, const Scope& outer) {
    Scope scope = {.variables = outer.variables, .depth = outer.depth + 1};
    for (const std::string& assignment : layer.set()) {
      ASSIGN_OR_RETURN(const auto setting, EvaluateAssignment(assignment, outer.variables));
      scope.variables[setting.first] = setting.second;
    }
    for (int i = 1; i < layer.input_size(); ++i)
      scope.names[absl::StrCat("input", i + 1)] = layer.input(i);
    return scope;
  }

  absl::Status ExpandBlock(const std::string& name, const std::string& input, Scope& scope) {
    const auto block = std::ranges::find(model_.block(), name, &proto::Model::Block::name);
    if (block == model_.block().end()) {
      std::vector<std::string> names;
      for (const proto::Model::Block& each : model_.block()) names.push_back(each.name());
      return BadInput("there is no block ", Quoted(name), Suggestion(name, names));
    }
    if (block->layer().empty()) return BadInput("the block ", Quoted(name), " has no layers");
    if (scope.depth > kMaxBlockDepth)
      return BadInput("blocks nest deeper than ", kMaxBlockDepth, "; does ", Quoted(name),
                      " use itself?");
    scope.last = scope.names["input"] = input;
    return ExpandAll(block->layer(),
                     lines_.Inside("block", static_cast<int>(block - model_.block().begin())),
                     scope);
  }

  // Returns the last copy's result.
  absl::StatusOr<std::string> ExpandUse(const proto::Layer& layer, const std::string& name,
                                        const Scope& outer) {
    const proto::Layer::Use& use = layer.use();
    if (use.has_repeat() && use.repeat() < 1)
      return BadInput("repeat must be at least 1, not ", use.repeat());
    ASSIGN_OR_RETURN(const Scope fresh, ScopeFor(layer, outer));
    const std::string prefix =
        use.has_prefix() ? use.prefix() : name + (use.has_repeat() ? ".{index}." : ".");
    std::string result = layer.input(0);
    for (int64_t index = 0; index < std::max<int64_t>(1, use.repeat()); ++index) {
      Scope scope = fresh;
      scope.prefix =
          outer.prefix + absl::StrReplaceAll(prefix, {{"{index}", absl::StrCat(index)},
                                                      {"{number}", absl::StrCat(index + 1)}});
      if (use.has_repeat()) {
        scope.variables["index"] = static_cast<double>(index);
        scope.variables["first"] = index == 0 ? 1 : 0;
      }
      RETURN_IF_ERROR(ExpandBlock(use.block(), result, scope));
      result = scope.last;
    }
    return result;
  }

  // `layer` has its full name.
  absl::Status ExpandCell(proto::Layer& layer, const Scope& outer) {
    proto::Layer::Cell& cell = *layer.mutable_cell();
    if (cell.state().empty()) return BadInput("a cell needs a state");
    if (cell.has_lengths()) cell.set_lengths(outer.Resolve(cell.lengths()));
    ASSIGN_OR_RETURN(Scope scope, ScopeFor(layer, outer));
    scope.prefix = layer.name() + ".";
    for (proto::Layer::Cell::State& state : *cell.mutable_state()) {
      RETURN_IF_ERROR(CheckName(state.name()));
      if (!state.has_next())
        return BadInput("the state ", Quoted(state.name()),
                        " needs `next`, the layer that gives its new value");
      RETURN_IF_ERROR(SetOptions(state.set(), scope.variables, "a state", state));
      state.clear_set();
      if (state.has_initial()) state.set_initial(outer.Resolve(state.initial()));
      scope.names[state.name()] = scope.prefix + state.name();
    }
    ModelFile::CellBlock& block = file_.cells[layer.name()];
    layers_ = &block.layers;
    RETURN_IF_ERROR(ExpandBlock(cell.block(), scope.prefix + "input", scope));
    layers_ = &file_.layers;
    block.output = scope.last;
    for (proto::Layer::Cell::State& state : *cell.mutable_state())
      state.set_next(scope.Resolve(state.next()));
    return absl::OkStatus();
  }

  const proto::Model& model_;
  const LineFinder& lines_;
  ModelFile& file_;
  std::vector<Located<proto::Layer>>* layers_ = &file_.layers;  // Or those of a cell.
  int expanded_ = 0;
  size_t expanded_bytes_ = 0;
  bool located_ = false;
};

}  // namespace

int LineFinder::Of(std::string_view field, int index) const {
  // A list in brackets has one location for all of its items.
  for (; index > 0 && tree_->GetLocation(type_->FindFieldByName(field), index).line < 0; --index) {
  }
  return tree_->GetLocation(type_->FindFieldByName(field), index).line + 1;
}

LineFinder LineFinder::Inside(std::string_view field, int index) const {
  const Field* descriptor = type_->FindFieldByName(field);
  return {descriptor->message_type(), tree_->GetTreeForNested(descriptor, index)};
}

absl::Status Expand(const proto::Model& model, const LineFinder& lines, const Variables& variables,
                    ModelFile& file) {
  Scope scope = {.variables = variables, .last = model.input(0).name()};
  RETURN_IF_ERROR(Expander(model, lines, file).ExpandAll(model.layer(), lines, scope));
  for (int i = 0; i < model.output_size(); ++i)
    file.outputs.push_back({scope.Resolve(model.output(i)), lines.Of("output", i)});
  if (file.outputs.empty())
    file.outputs.push_back({scope.last, lines.Of("layer", model.layer_size() - 1)});
  file.scores.push_back({model.loss(), lines.Of("loss", -1)});
  for (int i = 0; i < model.metric_size(); ++i)
    file.scores.push_back({model.metric(i), lines.Of("metric", i)});
  for (auto& [score, line] : file.scores) {
    // A metric follows the loss unless it says otherwise.
    const proto::Model::Score& loss = file.scores[0].message;
    score.set_input(score.has_input() ? scope.Resolve(score.input())
                    : &score == &loss ? file.outputs[0].message
                                      : loss.input());
    score.set_target(score.has_target() ? scope.Resolve(score.target()) : loss.target());
    if (loss.has_axis() && !score.has_axis() && score.input() == loss.input())
      score.set_axis(loss.axis());
    if (loss.has_ignore() && !score.has_ignore() && score.target() == loss.target())
      score.set_ignore(loss.ignore());
  }
  return absl::OkStatus();
}

}  // namespace lockstep
