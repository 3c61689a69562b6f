#pragma once

#include <optional>
#include <string>

#include "base/file.h"
#include "proto/events.pb.h"
#include "scheduler/effects.h"

namespace lockstep {

// Takes the epochs from `epoch` on, and any torn line, out of the run's metrics.jsonl. Whatever
// else is there stays.
absl::Status CutMetricsAt(const std::string& folder, int epoch);

// Writes metrics.jsonl and TensorBoard's events. Each file appears with its first record.
class MetricsWriter {
 public:
  explicit MetricsWriter(std::string folder) : folder_(std::move(folder)) {}

  // Lines that find no room on the disk are kept, and go out with the next or with Flush.
  absl::Status WriteEpoch(const Figures& figures);
  absl::Status Flush();
  bool has_unwritten() const { return !unwritten_.empty(); }
  absl::Status WriteScalars(const SchedulerEffects::Scalars& scalars);

 private:
  absl::Status WriteEvent(proto::Event event) const;

  const std::string folder_;
  std::string unwritten_;
  std::optional<AppendFile> events_;
};

}  // namespace lockstep
