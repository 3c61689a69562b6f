// The launcher's hand on each host: `lockstep agent`.
//
// It checks the host, starts the nodes, and passes on their output and their exit statuses. It
// adopts all their descendants, and ends them when the launcher says so, hangs up or falls silent.
// It is a process of its own so that it outlives a launcher that is killed.

#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "base/status.h"

namespace lockstep {

struct AgentOptions {
  // The words after `lockstep`. The secret is not among them: it comes through standard input, or
  // from a cluster's engine through the environment.
  std::vector<std::string> Arguments() const;
  static absl::StatusOr<AgentOptions> Parse(std::span<const std::string> words);

  std::optional<int> site;  // Absent under an engine: its rank for the task, plus 1.
  int port = 0;
  absl::Duration timeout;
  std::vector<std::string> addresses;  // Where the launcher may be.
};

absl::Status RunAgent(const AgentOptions& options);

}  // namespace lockstep
