#pragma once

#include <functional>

#include "tools/launcher/fleet.h"
#include "tools/launcher/output.h"

namespace lockstep {

// What makes the agent of `site` go to its nodes' folder and check its host.
proto::AgentMessage CheckFor(const LaunchPlan& plan, int site);

// Waits for every agent, has each check its host, and has the workers' hosts try the servers'.
// Every problem is shown, by host, before it fails. `poll` gives the fleet's next events, or an
// error if the launch is interrupted.
absl::Status CheckHosts(const LaunchPlan& plan, Fleet& fleet, JobOutput& output,
                        const std::function<absl::StatusOr<std::vector<Fleet::Event>>()>& poll);

}  // namespace lockstep
