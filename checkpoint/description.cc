#include "checkpoint/description.h"

#include <google/protobuf/text_format.h>

#include <algorithm>
#include <array>

#include "base/mxnet_params.h"
#include "base/safetensors.h"
#include "base/text.h"
#include "checkpoint/silent_parser.h"
#include "job/fields.h"
#include "job/job.h"

namespace lockstep {
namespace {

constexpr int kFormat = 1;

// Each is off when it is empty, 0 or false. The crop flags change how images are scaled.
constexpr std::array kScalingFlags = {
    "image_shape",         "resize", "rgb_mean",   "rgb_std", "pad_size", "random_crop",
    "random_resized_crop", "window", "standardize"};
constexpr std::array kColumnFlags = {"label_column", "feature_columns"};
constexpr std::array kModelFlags = {"num_classes", "top_k"};

bool IsOn(const proto::Job& job, const std::string& flag) {
  return FieldText(job, flag) != FieldText(proto::Job(), flag);
}

void Copy(const std::string& flag, const proto::Job& from, proto::Job& to) {
  SetField(flag, FieldText(from, flag), to).IgnoreError();  // It has been set from such text.
  to.add_given(flag);
}

std::string Setting(const proto::Job& job, const std::string& flag) {
  return IsOn(job, flag) ? absl::StrCat("--", flag, "=", FieldText(job, flag)) : "no --" + flag;
}

}  // namespace

proto::Description DescriptionOf(const proto::Job& job,
                                 const std::optional<std::string>& model_text,
                                 const google::protobuf::RepeatedPtrField<proto::Field>& fields) {
  proto::Description description;
  description.set_format(kFormat);
  proto::Job& flags = *description.mutable_flags();
  if (model_text) description.set_model_text(*model_text);
  // A built-in model wins over a file of its name.
  if (!model_text || job.model().find_first_of("./") == std::string::npos)
    Copy("model", job, flags);
  for (const auto& list : std::initializer_list<std::span<const char* const>>{
           kModelFlags, kScalingFlags, kColumnFlags}) {
    for (const char* flag : list) {
      if (IsOn(job, flag)) Copy(flag, job, flags);
    }
  }
  if (WasGiven(job, "dropout")) Copy("dropout", job, flags);
  for (const char* flag : {"csv_decimal", "csv_separator"}) {
    if (IsOn(job, flag)) Copy(flag, job, flags);
  }
  if (job.window() > 0) Copy("window_label", job, flags);
  *description.mutable_fields() = fields;
  for (proto::Field& field : *description.mutable_fields()) {
    field.clear_measured();
    field.clear_class_samples();
  }
  return description;
}

std::string DescriptionText(const proto::Description& description) {
  std::string text;
  google::protobuf::TextFormat::PrintToString(description, &text);
  return text;
}

absl::StatusOr<proto::Description> ParseDescription(std::string_view text) {
  // A later format may have fields that this one cannot parse.
  proto::Description description;
  if (ParseSilently(text.substr(0, text.find('\n')), description) && description.format() > kFormat)
    return BadInput("its description has format ", description.format(),
                    ", and this Lockstep reads up to format ", kFormat);
  const std::vector<std::string> known = JobFlagNames();
  const auto is_flag = [&](const std::string& name) { return std::ranges::count(known, name) > 0; };
  if (!ParseSilently(text, description) || description.format() != kFormat ||
      !std::ranges::all_of(description.flags().given(), is_flag))
    return BadInput("the description in its metadata is damaged");
  return description;
}

absl::StatusOr<std::optional<proto::Description>> ReadDescription(const std::string& path) {
  ASSIGN_OR_RETURN(const Bytes file, MapFile(path));
  if (IsMxnetParams(file.view())) return std::nullopt;
  ASSIGN_OR_RETURN(const Metadata metadata, InContext(path, ParseSafetensorsMetadata(file)));
  if (!metadata.contains(kDescriptionKey)) return std::nullopt;
  return InContext(path, ParseDescription(metadata.at(kDescriptionKey)));
}

absl::Status AdoptDescribedFlags(const proto::Description& description, proto::Job& job) {
  proto::Job adopted = description.flags();
  adopted.clear_given();
  const auto adopt = [&](const std::string& flag) {
    if (WasGiven(description.flags(), flag) && !WasGiven(job, flag)) adopted.add_given(flag);
  };
  std::ranges::for_each(kScalingFlags, adopt);
  std::ranges::for_each(kColumnFlags, adopt);
  adopt("window_label");
  adopt("num_classes");
  // Another model may lack the variables, or the classes.
  if (!WasGiven(job, "model") && job.network().empty())
    std::ranges::for_each(std::array{"model", "dropout", "top_k"}, adopt);
  return AdoptFlags(adopted, job);
}

std::vector<std::string> DifferencesInPreprocessing(const proto::Description& trained,
                                                    const proto::Description& now) {
  std::vector<std::string> differences;
  for (const char* flag : kScalingFlags) {
    if (FieldText(trained.flags(), flag) != FieldText(now.flags(), flag))
      differences.push_back(absl::StrCat(Setting(trained.flags(), flag), " then, ",
                                         Setting(now.flags(), flag), " now"));
  }
  for (const auto& [field, what] : {std::pair("data", "column"), {"label", "class"}}) {
    const std::vector<std::string> before = NamesOf(trained, field);
    const std::vector<std::string> after = NamesOf(now, field);
    // With other numbers of columns or of outputs, a layer is new or the file is refused.
    const bool keeps_layer = before.size() == after.size() ||
                             (std::string_view(field) == "label" &&
                              trained.flags().num_classes() == now.flags().num_classes());
    const auto [one, other] = std::ranges::mismatch(before, after);
    if (keeps_layer && one != before.end() && other != after.end())
      differences.push_back(absl::StrCat(what, " ", one - before.begin(), " was ", Quoted(*one),
                                         " then, and is ", Quoted(*other), " now"));
  }
  for (const proto::Field& before : trained.fields()) {
    const auto after = std::ranges::find(now.fields(), before.name(), &proto::Field::name);
    if (after == now.fields().end() || before.mean().empty() || after->mean().empty()) continue;
    if (!std::ranges::equal(before.mean(), after->mean()) ||
        !std::ranges::equal(before.deviation(), after->deviation()))
      differences.push_back(
          absl::StrCat("the ", before.name(), " had another mean or deviation for --standardize"));
  }
  return differences;
}

std::vector<std::string> NamesOf(const proto::Description& description, std::string_view field) {
  const auto found = std::ranges::find(description.fields(), field, &proto::Field::name);
  if (found == description.fields().end()) return {};
  return {found->classes().begin(), found->classes().end()};
}

}  // namespace lockstep
