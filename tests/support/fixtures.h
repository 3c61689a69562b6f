#pragma once

#include <string>
#include <string_view>

#include "proto/control.pb.h"

namespace lockstep {

// The job that these flags describe, with spaces between them, fitted to `num_workers`.
proto::Job JobOf(std::string_view flags, int num_workers = 1);

// A loss, and one tensor of `values` weights.
google::protobuf::RepeatedPtrField<proto::TensorSpec> PlainTensors(int64_t values);

// Writes a file in a folder of this process's own, and returns its path.
std::string WriteTemporary(const std::string& name, std::string_view bytes);

}  // namespace lockstep
