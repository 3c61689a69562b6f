#pragma once

#include <string>
#include <vector>

#include "absl/time/time.h"
#include "kernels/device.h"
#include "kvstore/layout.h"
#include "nn/graph.h"

namespace lockstep {

// A model with random weights and one random batch, to be run on any device.
struct Trial {
  static absl::StatusOr<Trial> Of(const std::string& model_text, int64_t batch);

  // The sums of all tensors after a training pass, or those of the metrics after an evaluation. The
  // pass is then repeated, which finds out a kernel that adds to what it should overwrite, and
  // `time` may ask how long the repeats took.
  absl::StatusOr<std::vector<float>> Run(Device& device, bool training, int repeats = 1,
                                         absl::Duration* time = nullptr) const;

  // An error that names the first tensor in which two results of Run differ by more than rounding.
  // A NaN differs from everything.
  absl::Status Compare(const std::vector<float>& expected, const std::vector<float>& found) const;

  Graph graph;
  Layout layout;
  int64_t batch = 0;
  std::vector<float> tensors;
  std::vector<std::vector<float>> inputs;  // The graph's, and then the keys.
};

// Holds `device` against the reference kernels, in training and in evaluation.
absl::Status CheckAgainstReference(const Trial& trial, Device& device);

}  // namespace lockstep
