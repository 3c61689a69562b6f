// Layers for sequences that are padded to one number of steps.

#pragma once

#include <optional>
#include <string>

#include "nn/builder.h"

namespace lockstep {

// A recurrent layer's `lengths`. Without them every sample has all steps.
class Lengths {
 public:
  // `name` is that of an input, or empty.
  static absl::StatusOr<Lengths> Find(const std::string& name, int64_t steps,
                                      GraphBuilder& builder);

  const std::optional<int>& value() const { return value_; }

  // `sequence`, whose steps come first in memory, with zeros beyond each sample's end.
  absl::StatusOr<int> Mask(int sequence, GraphBuilder& builder) const;
  // `after` for the samples that have step `step`, and `before` for those that have ended.
  absl::StatusOr<int> Hold(int64_t step, int before, int after, GraphBuilder& builder) const;
  // Publishes a masked `sequence` as .sequence, and each sample's last step, like `step`, as .last.
  absl::Status Publish(int sequence, const Value& step, GraphBuilder& builder) const;

 private:
  int64_t steps_ = 0;
  std::optional<int> value_;
};

}  // namespace lockstep
