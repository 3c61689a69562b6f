// Converts between a flag's text and the field of proto::Job that has the flag's name.

#pragma once

#include <string>
#include <vector>

#include "base/status.h"
#include "proto/job.pb.h"

namespace lockstep {

std::vector<std::string> JobFlagNames();

// `name` must be one of JobFlagNames().
absl::Status SetField(const std::string& name, const std::string& text, proto::Job& job);
std::string FieldText(const proto::Job& job, const std::string& name);

}  // namespace lockstep
