#pragma once

#include <optional>
#include <string>

#include "base/file.h"
#include "proto/events.pb.h"
#include "scheduler/effects.h"

namespace lockstep {

// Writes metrics.jsonl and TensorBoard's events. Each file appears with its first record.
class MetricsWriter {
 public:
  explicit MetricsWriter(std::string folder) : folder_(std::move(folder)) {}

  absl::Status WriteEpoch(const Figures& figures) const;
  absl::Status WriteScalars(const SchedulerEffects::Scalars& scalars);

 private:
  absl::Status WriteEvent(proto::Event event) const;

  const std::string folder_;
  std::optional<AppendFile> events_;
};

}  // namespace lockstep
