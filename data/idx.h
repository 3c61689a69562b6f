// The IDX format of MNIST, plain or compressed with gzip.

#pragma once

#include "data/array.h"
#include "data/companion.h"

namespace lockstep {

absl::StatusOr<Array> ParseIdx(const Bytes& file);

inline absl::StatusOr<Arrays> ReadIdx(const DataRequest& request) {
  return ReadWithCompanions(request, ParseIdx);
}

}  // namespace lockstep
