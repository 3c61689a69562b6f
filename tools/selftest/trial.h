#pragma once

#include <string>
#include <vector>

#include "absl/time/time.h"
#include "kernels/device.h"
#include "nn/graph.h"
#include "protocol/layout.h"

namespace lockstep {

// A model with random weights and one random batch, to be run on any device.
struct Trial {
  // A layer that is named 'frozen' is so.
  static absl::StatusOr<Trial> Of(const std::string& model_text, int64_t batch);

  // Gives the weights and inputs no more digits than TF32 has, and allows for its errors. The first
  // layer is then exact, so that a maximum or a ReLU behind it decides as it does in float32.
  void AllowTf32();
  // Likewise for bfloat16: the layer 'x' and the inputs get so few digits that its output is exact.
  void UseBfloat16();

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
  int64_t last_batch = 0;    // If positive, Run ends with a pass over only this many samples.
  bool is_plain = false;     // See Executor::Options.
  bool is_bfloat16 = false;  // Likewise.
  // Of a tensor's largest value, since its small ones come from cancellation.
  float tolerance = 1e-4F;
  std::vector<float> tensors;
  std::vector<std::vector<float>> inputs;  // The graph's, and then the keys.
};

// Holds `device` against `oracle`, which runs the plain graph unless fusion changes where bfloat16
// rounds: in training, in training on a short batch after a full one, and in evaluation.
absl::Status CheckAgainst(Device& oracle, Trial trial, Device& device);
absl::Status CheckAgainstReference(const Trial& trial, Device& device);

}  // namespace lockstep
