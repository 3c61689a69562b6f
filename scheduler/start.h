#pragma once

#include <optional>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "scheduler/roster.h"
#include "scheduler/survey.h"

namespace lockstep {

// The content of the files that the job names and that only the scheduler's host needs to have.
struct JobFiles {
  StoredTensors starting_weights;
  std::optional<std::string> model_text;
  std::optional<Checkpoint> resumed;
  std::vector<std::string> changes;  // Of the flags, since that checkpoint.

  // Whether the values come from a checkpoint or from --init_from.
  bool has_weights() const {
    return !starting_weights.empty() || (resumed && !resumed->tensors.empty());
  }
};

// What a job of plans starts from.
struct Start {
  // Every worker must be ready. Completes `job` with what they have found or decided.
  static absl::StatusOr<Start> Of(Roster& roster, JobFiles files, proto::Job& job);

  Survey survey;
  Checkpoint origin;
  std::vector<std::string> notes;  // For the log.
};

}  // namespace lockstep
