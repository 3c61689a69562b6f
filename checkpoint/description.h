// A trained model carries its model file, classes, columns and preprocessing.

#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/status.h"
#include "proto/description.pb.h"

namespace lockstep {

// Equal for all jobs that differ only in how they are run. `model_text` is that of a model file.
proto::Description DescriptionOf(const proto::Job& job,
                                 const std::optional<std::string>& model_text,
                                 const google::protobuf::RepeatedPtrField<proto::Field>& fields);

// For the metadata of a safetensors file, under this key.
inline constexpr const char* kDescriptionKey = "lockstep";
std::string DescriptionText(const proto::Description& description);
absl::StatusOr<proto::Description> ParseDescription(std::string_view text);

// Nothing for a file of weights that has none, as those of scripts and of other programs.
absl::StatusOr<std::optional<proto::Description>> ReadDescription(const std::string& path);

// Gives `job` the described flags that it was not given itself.
absl::Status AdoptDescribedFlags(const proto::Description& description, proto::Job& job);

// How `now` turns samples into inputs and labels otherwise than `trained` did, such as
// "--rgb_mean=1,2,3 then, no --rgb_mean now". Empty if it does not.
std::vector<std::string> DifferencesInPreprocessing(const proto::Description& trained,
                                                    const proto::Description& now);

// The names that the description has for a field's values: classes for the label, and for the data
// a table's columns, with the label's last.
std::vector<std::string> NamesOf(const proto::Description& description, std::string_view field);

}  // namespace lockstep
