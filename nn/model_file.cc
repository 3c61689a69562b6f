#include "nn/model_file.h"

#include <google/protobuf/io/tokenizer.h>
#include <google/protobuf/text_format.h>

#include <algorithm>
#include <array>
#include <filesystem>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/text.h"
#include "nn/expansion.h"

namespace lockstep {
namespace {

using google::protobuf::TextFormat;

using BuiltIn = std::pair<std::string_view, std::string_view>;
constexpr auto kBuiltIns = std::to_array<BuiltIn>({
#include "nn/built_in_models.inc"
});

// For protobuf's `Message type "T" has no field named "f".`, the field that was probably meant.
std::string Reworded(std::string_view message) {
  constexpr std::string_view kMiddle = "\" has no field named \"";
  std::string_view rest = message;
  if (!absl::ConsumePrefix(&rest, "Message type \"") || !absl::StrContains(rest, kMiddle))
    return std::string(absl::StripSuffix(message, "."));
  const auto* type = proto::Model::descriptor()->file()->pool()->FindMessageTypeByName(
      rest.substr(0, rest.find(kMiddle)));
  const std::string_view typed =
      absl::StripSuffix(rest.substr(rest.find(kMiddle) + kMiddle.size()), "\".");
  std::vector<std::string> fields;
  for (int i = 0; type != nullptr && i < type->field_count(); ++i)
    fields.emplace_back(type->field(i)->name());
  return absl::StrCat("unknown field ", Quoted(typed), Suggestion(typed, fields));
}

// For protobuf's `Unknown enumeration value of "v" for field "f".`, the values that there are.
std::string WithChoices(std::string_view message) {
  const std::vector<std::string_view> parts = absl::StrSplit(message, '"');
  if (parts.size() != 5 || !parts[0].starts_with("Unknown enumeration value"))
    return Reworded(message);
  std::vector<std::string> choices;
  for (const auto* type :
       {proto::Model::Score::Type_descriptor(), proto::Layer::Upsample::Mode_descriptor(),
        proto::Layer::ConvLstm::Activation_descriptor()}) {
    if (!absl::EqualsIgnoreCase(type->name(), parts[3])) continue;
    for (int i = 0; i < type->value_count(); ++i) choices.emplace_back(type->value(i)->name());
  }
  return absl::StrCat("unknown ", parts[3], " ", Quoted(parts[1]), Suggestion(parts[1], choices));
}

class FirstError : public google::protobuf::io::ErrorCollector {
 public:
  void RecordError(int line, google::protobuf::io::ColumnNumber /*column*/,
                   std::string_view message) override {
    status.Update(BadInput("line ", line + 1, ": ", WithChoices(message).substr(0, 400)));
  }

  absl::Status status;
};

absl::StatusOr<Variables> ReadVariables(const proto::Model& model, const LineFinder& lines,
                                        const ModelFile& file, Variables settings) {
  Variables variables;
  for (int i = 0; i < model.variable_size(); ++i) {
    ASSIGN_OR_RETURN(const auto variable,
                     InContext(file.Where(lines.Of("variable", i)),
                               EvaluateAssignment(model.variable(i), variables)));
    const auto setting = settings.extract(variable.first);
    variables[variable.first] = setting.empty() ? variable.second : setting.mapped();
  }
  if (settings.empty()) return variables;
  const std::string& name = settings.begin()->first;
  return BadInput("--", name, " means nothing to the model ", file.name, ", which has no variable ",
                  name);
}

}  // namespace

absl::StatusOr<ModelFile> ParseModel(std::string_view text, const std::string& path,
                                     const Variables& settings) {
  proto::Model model;
  FirstError error;
  TextFormat::ParseInfoTree locations;
  TextFormat::Parser parser;
  parser.RecordErrorsTo(&error);
  parser.WriteLocationsTo(&locations);
  if (!parser.ParseFromString(NormalizeText(text), &model))
    return BadInput(path, " ", error.status.message());
  if (model.input().empty() || model.layer().empty() || !model.has_loss()) {
    return BadInput(path, ": a model needs an input, a layer and a loss");
  }
  const LineFinder lines(proto::Model::descriptor(), &locations);
  ModelFile file = {
      .path = path,
      .name = model.has_name() ? model.name() : std::filesystem::path(path).stem().string()};
  for (int i = 0; i < model.input_size(); ++i)
    file.inputs.push_back({model.input(i), lines.Of("input", i)});
  ASSIGN_OR_RETURN(const Variables variables, ReadVariables(model, lines, file, settings));
  RETURN_IF_ERROR(Expand(model, lines, variables, file));
  return file;
}

std::optional<std::string_view> BuiltInModel(std::string_view name) {
  const auto* model = std::ranges::find(kBuiltIns, name, &BuiltIn::first);
  return model == kBuiltIns.end() ? std::nullopt : std::optional(model->second);
}

std::vector<std::string> BuiltInModelNames() {
  std::vector<std::string> names;
  for (const auto& [name, text] : kBuiltIns) names.emplace_back(name);
  return names;
}

}  // namespace lockstep
