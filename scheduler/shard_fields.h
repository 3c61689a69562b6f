#pragma once

#include <span>

#include "base/status.h"
#include "proto/control.pb.h"

namespace lockstep {

// The fields of all training data, from those of its shards. Classes and columns are matched by
// name: the classes are those of all shards, and the columns have the first shard's order. It is
// empty if no shard has fields.
absl::StatusOr<std::vector<proto::Field>> JoinFields(const proto::Job& job,
                                                     std::span<const proto::Shard> shards);

}  // namespace lockstep
