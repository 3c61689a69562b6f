// The subcommands of `lockstep`. Each gets its parsed command line and returns the exit status.

#pragma once

#include "job/command_line.h"

namespace lockstep {

absl::StatusOr<int> BenchCommand(const CommandLine& line);
absl::StatusOr<int> StatusCommand(const CommandLine& line);
absl::StatusOr<int> DescribeCommand(const CommandLine& line);
absl::StatusOr<int> EvalCommand(const CommandLine& line);
absl::StatusOr<int> PredictCommand(const CommandLine& line);
absl::StatusOr<int> SelftestCommand(const CommandLine& line);
absl::StatusOr<int> PackCommand(const CommandLine& line);

}  // namespace lockstep
