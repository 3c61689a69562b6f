// The values that a job starts from: drawn from the seed, or taken from --init_from.

#pragma once

#include <string>
#include <vector>

#include "base/safetensors.h"
#include "kvstore/layout.h"

namespace lockstep {

// Safetensors or MXNet's .params, by its content.
absl::StatusOr<StoredTensors> ReadWeightsFile(const std::string& path);

// Checks `stored` against the model, and returns sentences for the log. With `new_head`, a last
// layer of another size is taken out of `stored`, so that it is drawn afresh.
absl::StatusOr<std::vector<std::string>> FitWeights(const TensorSpecs& model, bool new_head,
                                                    StoredTensors& stored);

// One chunk of the starting values. A tensor that is not `stored` is drawn as its spec says.
std::vector<float> StartingChunk(const Layout& layout, int chunk, uint64_t seed,
                                 const StoredTensors& stored);

}  // namespace lockstep
