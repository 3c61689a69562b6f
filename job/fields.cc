#include "job/fields.h"

#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/text.h"

namespace lockstep {
namespace {

using Field = google::protobuf::FieldDescriptor;

absl::Status SetEnum(const Field* field, const std::string& text, proto::Job& job) {
  const auto* type = field->enum_type();
  if (const auto* value = type->FindValueByName(absl::AsciiStrToLower(text))) {
    proto::Job::GetReflection()->SetEnum(&job, field, value);
    return absl::OkStatus();
  }
  std::vector<std::string_view> names;
  for (int i = 0; i < type->value_count(); ++i) names.push_back(type->value(i)->name());
  return BadInput("--", field->name(), " must be one of ", absl::StrJoin(names, ", "), ", not ",
                  Quoted(text));
}

bool ParseFinite(std::string_view text, double& value) {
  return absl::SimpleAtod(text, &value) && std::isfinite(value);
}

absl::Status SetList(const Field* field, const std::string& text, proto::Job& job) {
  const auto& access = *proto::Job::GetReflection();
  const bool whole = field->cpp_type() == Field::CPPTYPE_INT32;
  access.ClearField(&job, field);
  for (const std::string_view item :
       absl::StrSplit(text, absl::ByAnyChar(", ()[]"), absl::SkipEmpty())) {
    int32_t integer = 0;
    double real = 0;
    if (whole && absl::SimpleAtoi(item, &integer)) {
      access.AddInt32(&job, field, integer);
    } else if (!whole && ParseFinite(item, real)) {
      access.AddDouble(&job, field, real);
    } else {
      return BadInput("--", field->name(), " must be ", whole ? "whole " : "",
                      "numbers with commas between them, not ", Quoted(text));
    }
  }
  return absl::OkStatus();
}

template <typename T>
T Integer(const std::string& text) {
  T value = 0;
  return absl::SimpleAtoi(text, &value) ? value : 0;  // gflags has checked the text.
}

}  // namespace

std::vector<std::string> JobFlagNames() {
  std::vector<std::string> names;
  for (int i = 0; i < proto::Job::descriptor()->field_count(); ++i) {
    const Field* field = proto::Job::descriptor()->field(i);
    if (field->name() != "given" && field->name() != "num_shards")
      names.emplace_back(field->name());
  }
  return names;
}

absl::Status SetField(const std::string& name, const std::string& text, proto::Job& job) {
  const Field* field = proto::Job::descriptor()->FindFieldByName(name);
  const auto& access = *proto::Job::GetReflection();
  if (field->is_repeated()) return SetList(field, text, job);
  switch (field->cpp_type()) {
    case Field::CPPTYPE_ENUM:
      return SetEnum(field, text, job);
    case Field::CPPTYPE_BOOL:
      access.SetBool(&job, field, text == "true");
      break;
    case Field::CPPTYPE_INT32:
      access.SetInt32(&job, field, Integer<int32_t>(text));
      break;
    case Field::CPPTYPE_INT64:
      access.SetInt64(&job, field, Integer<int64_t>(text));
      break;
    case Field::CPPTYPE_UINT64:
      access.SetUInt64(&job, field, Integer<uint64_t>(text));
      break;
    case Field::CPPTYPE_DOUBLE: {
      double value = 0;
      if (!ParseFinite(text, value))
        return BadInput("--", name, " must be a finite number, not ", Quoted(text));
      access.SetDouble(&job, field, value);
      break;
    }
    default:
      access.SetString(&job, field, text);
  }
  return absl::OkStatus();
}

std::string FieldText(const proto::Job& job, const std::string& name) {
  const Field* field = proto::Job::descriptor()->FindFieldByName(name);
  const auto& access = *proto::Job::GetReflection();
  if (field->is_repeated()) {
    if (field->cpp_type() == Field::CPPTYPE_INT32) {
      return absl::StrJoin(access.GetRepeatedFieldRef<int32_t>(job, field), ",");
    }
    return absl::StrJoin(access.GetRepeatedFieldRef<double>(job, field), ",",
                         [](std::string* out, double value) { *out += NumberText(value); });
  }
  switch (field->cpp_type()) {
    case Field::CPPTYPE_ENUM:
      return std::string(access.GetEnum(job, field)->name());
    case Field::CPPTYPE_BOOL:
      return access.GetBool(job, field) ? "true" : "false";
    case Field::CPPTYPE_INT32:
      return absl::StrCat(access.GetInt32(job, field));
    case Field::CPPTYPE_INT64:
      return absl::StrCat(access.GetInt64(job, field));
    case Field::CPPTYPE_UINT64:
      return absl::StrCat(access.GetUInt64(job, field));
    case Field::CPPTYPE_DOUBLE:
      return NumberText(access.GetDouble(job, field));
    default:
      return access.GetString(job, field);
  }
}

}  // namespace lockstep
