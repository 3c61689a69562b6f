// `lockstep selftest`: every kind of layer on this host's device, against the reference kernels.

#include <cstdio>

#include "absl/strings/str_format.h"
#include "base/text.h"
#include "feed/hardware.h"
#include "job/job.h"
#include "tools/cli/commands.h"
#include "tools/selftest/cases.h"
#include "tools/selftest/trial.h"

namespace lockstep {
namespace {

// Returns the time of one training pass.
absl::StatusOr<absl::Duration> Check(const LayerCase& layer, Device& device) {
  constexpr int kTimedPasses = 20;
  absl::Duration time;
  for (const int64_t batch : {2, 37}) {
    ASSIGN_OR_RETURN(const Trial trial, Trial::Of(layer.model, batch));
    RETURN_IF_ERROR(InContext(Count(batch, "sample"), CheckAgainstReference(trial, device)));
    ASSIGN_OR_RETURN(const std::vector<float> first, trial.Run(device, /*training=*/true));
    ASSIGN_OR_RETURN(const std::vector<float> again,
                     trial.Run(device, /*training=*/true, kTimedPasses, &time));
    if (first != again) return Failure("two runs give different bits");
  }
  return time / kTimedPasses;
}

}  // namespace

absl::StatusOr<int> SelftestCommand(const CommandLine& line) {
  if (!line.rest.empty()) return BadInput("expected a flag, found ", Quoted(line.rest[0]));
  ASSIGN_OR_RETURN(const proto::Job job, JobFromFlags());
  ASSIGN_OR_RETURN(const Hardware hardware, Hardware::Find(job));
  if (!hardware.reason().empty()) std::puts(hardware.reason().c_str());
  int failed = 0;
  const std::vector<LayerCase> cases = LayerCases();
  for (const LayerCase& layer : cases) {
    // A device keeps its first failure, so each case gets a new one.
    ASSIGN_OR_RETURN(const std::unique_ptr<Device> device, hardware.OpenOne(job));
    const absl::StatusOr<absl::Duration> time = Check(layer, *device);
    failed += time.ok() ? 0 : 1;
    absl::PrintF("%-30s %s\n", layer.name,
                 time.ok()
                     ? absl::StrFormat("ok %9.3f ms a pass", absl::ToDoubleMilliseconds(*time))
                     : absl::StrCat("FAILED: ", time.status().message()));
    std::fflush(stdout);
  }
  absl::PrintF("%d passed, %d failed on %s\n", std::ssize(cases) - failed, failed,
               hardware.Description());
  return failed == 0 ? 0 : kExitFailed;
}

}  // namespace lockstep
