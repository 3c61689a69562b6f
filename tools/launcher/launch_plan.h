// What `lockstep launch` or `lockstep join` will run where.

#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "job/command_line.h"
#include "proto/agent.pb.h"
#include "proto/control.pb.h"
#include "tools/launcher/hosts_file.h"

namespace lockstep {

enum class LauncherKind : uint8_t { kLocal, kSsh, kMpi, kSlurm };

// A place with an agent. Site 0 is the launching host, and has the scheduler. Under ssh the others
// are the hosts in use; under a cluster's engine each node has a site of its own.
struct Site {
  std::string Label() const { return host ? host->Label() : ""; }

  std::optional<Host> host;
};

struct NodePlan {
  std::string Name() const;  // "worker 0"
  bool is_scheduler() const { return !role; }

  std::optional<proto::Role> role;
  int rank = 0;
  int site = 0;
  // The agent finds Lockstep's own programs in its own tree.
  std::vector<std::string> command;
  std::vector<std::string> environment;
  bool is_users_program = false;
};

struct LaunchPlan {
  // Reads the flags that `line` has set. It finds every mistake that shows without the hosts.
  static absl::StatusOr<LaunchPlan> Of(const CommandLine& line);
  // For more workers of the job that runs in `folder`. It moves to that job's working folder. The
  // scheduler is only a placeholder, and ranks count from 0 until it has given others.
  static absl::StatusOr<LaunchPlan> ToJoin(const std::string& folder, const CommandLine& line);

  // Whether everything runs on this host, and so listens on loopback only.
  bool IsLocal() const;

  // For each stage before the nodes start. A login can take a while whatever the flags say.
  absl::Duration SetUpTimeout() const;

  CommandLine line;
  std::optional<proto::Invitation> invitation;  // Of the job to join.
  LauncherKind kind = LauncherKind::kLocal;
  proto::Job job;
  std::vector<Site> sites;
  std::vector<NodePlan> nodes;  // The scheduler, the workers, the servers.
  std::vector<std::string> ssh_options;
  std::vector<std::string> engine_options;
  std::string sync_folder;
  std::string scheduler_host;  // Empty for any address of this host.
  bool dry_run = false;
  bool shows_only_program = false;  // Of standard output, only a user's program's, as it is.
  std::vector<std::string> warnings;

 private:
  static absl::StatusOr<LaunchPlan> Make(const CommandLine& line,
                                         const std::optional<proto::Invitation>& invitation);
};

}  // namespace lockstep
