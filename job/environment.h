// What a node is told through its environment: MXNet's DMLC_* variables and the job's secret.

#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "base/status.h"
#include "job/command_line.h"
#include "proto/job.pb.h"

namespace lockstep {

struct NodeOptions {
  proto::Job job;              // From this process's flags. The scheduler's is the one that counts.
  int num_workers = 0;         // DMLC_NUM_WORKER; the scheduler only
  int num_servers = 0;         // DMLC_NUM_SERVER; the scheduler only
  std::string scheduler_host;  // DMLC_PS_ROOT_URI
  int scheduler_port = 0;      // DMLC_PS_ROOT_PORT; 0 lets the scheduler's system choose
  int weights_port = 0;        // LOCKSTEP_WEIGHTS_PORT; likewise, and the scheduler only
  std::optional<int> rank;     // DMLC_WORKER_ID or DMLC_SERVER_ID
  std::string node_host;       // DMLC_NODE_HOST
  std::string interface;       // DMLC_INTERFACE
  std::string secret;          // LOCKSTEP_SECRET, or the content of LOCKSTEP_SECRET_FILE
  std::string host_label;      // LOCKSTEP_HOST: this host as the hosts file names it
  bool launched =
      false;  // LOCKSTEP_LAUNCHED: a launcher has made the run's folder and keeps the logs
};

// The value of an environment variable, or "".
std::string Variable(const char* name);

absl::StatusOr<std::string> SecretFromEnvironment();

// For --resume=auto: makes `job` resume if its folder holds a checkpoint.
absl::Status SettleResume(const CommandLine& line, proto::Job& job);

// Reads the environment, and the flags that have been parsed.
absl::StatusOr<NodeOptions> ReadNodeOptions(std::string_view role);

// The whole of a node's main(): reads flags and environment once, calls `run`, and returns the exit
// status. `role` is "scheduler", "server" or "worker".
int NodeMain(std::string_view role, int argc, char** argv,
             absl::StatusOr<int> (*run)(const NodeOptions&));

}  // namespace lockstep
