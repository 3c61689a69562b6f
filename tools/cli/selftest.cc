// `lockstep selftest`: every kind of layer on this host's device, against kernels that are trusted.

#include <gflags/gflags.h>

#include <cstdio>

#include "absl/strings/str_format.h"
#include "base/text.h"
#include "engine/hardware.h"
#include "job/job.h"
#include "kernels/reference/reference.h"
#include "tools/cli/commands.h"
#include "tools/selftest/cases.h"
#include "tools/selftest/trial.h"

DEFINE_string(shapes, "small",
              "small: every kind of layer, at odd sizes. real: the layers of ResNet-50 and other "
              "large ones, for --batch_size=128 and --image_shape=3,224,224 on a GPU, and for 8 "
              "and 3,32,32 on the CPU.");

namespace lockstep {
namespace {

struct Suite {
  std::vector<LayerCase> cases;
  std::vector<int64_t> batches;
  std::unique_ptr<Device> oracle = std::make_unique<ReferenceDevice>();
  float tolerance = Trial().tolerance;
  int timed_passes = 20;
};

// The reference kernels would take hours at real shapes, so there a GPU is held against the CPU.
// Both then add up millions of terms in float32, and now and then pick another of two near maxima.
absl::StatusOr<Suite> SuiteFor(const proto::Job& job, bool is_gpu) {
  const bool has_sizes = WasGiven(job, "batch_size") || !job.image_shape().empty();
  if (FLAGS_shapes == "small" && !has_sizes) return Suite{LayerCases(), {2, 37}};
  if (FLAGS_shapes == "small") return BadInput("--batch_size and --image_shape need --shapes=real");
  if (FLAGS_shapes != "real")
    return BadInput("--shapes must be small or real, not ", Quoted(FLAGS_shapes));
  const auto& shape = job.image_shape();
  if (!shape.empty() && (shape.size() != 3 || shape[0] != 3 || shape[1] != shape[2] ||
                         shape[1] < 32 || shape[1] > 1024))
    return BadInput("--image_shape must be 3,N,N with N from 32 to 1024");
  const int64_t batch = WasGiven(job, "batch_size") ? job.batch_size() : is_gpu ? 128 : 8;
  if (batch < 8 || batch > 4096) return BadInput("--batch_size must be from 8 to 4096");
  Suite suite = {.cases = RealCases(!shape.empty() ? shape[1]
                                    : is_gpu       ? 224
                                                   : 32),
                 .batches = {batch},
                 .tolerance = 1e-3F,
                 .timed_passes = 3};
  if (!is_gpu) return suite;
  ASSIGN_OR_RETURN(suite.oracle, Hardware().OpenOne(job));
  return suite;
}

// Returns the time of one training pass.
absl::StatusOr<absl::Duration> Check(const LayerCase& layer, const Suite& suite,
                                     const proto::Job& job, Device& device) {
  absl::Duration time;
  for (const int64_t batch : suite.batches) {
    ASSIGN_OR_RETURN(Trial trial, Trial::Of(layer.model, batch));
    trial.tolerance = suite.tolerance;
    if (job.dtype() == "tf32" || job.fast_math()) trial.AllowTf32();
    if (job.dtype() == "bfloat16") trial.UseBfloat16();
    RETURN_IF_ERROR(InContext(Count(batch, "sample"), CheckAgainst(*suite.oracle, trial, device)));
    ASSIGN_OR_RETURN(const std::vector<float> first,
                     trial.Run(device, /*training=*/true, /*repeats=*/0));
    ASSIGN_OR_RETURN(const std::vector<float> again,
                     trial.Run(device, /*training=*/true, suite.timed_passes, &time));
    if (first != again && !job.fast_math()) return Failure("two runs give different bits");
  }
  return time / suite.timed_passes;
}

}  // namespace

absl::StatusOr<int> SelftestCommand(const CommandLine& line) {
  if (!line.rest.empty()) return BadInput("expected a flag, found ", Quoted(line.rest[0]));
  Hardware::PrepareProcess();
  ASSIGN_OR_RETURN(const proto::Job job, JobFromFlags());
  ASSIGN_OR_RETURN(const Hardware hardware, Hardware::Find(job));
  ASSIGN_OR_RETURN(const Suite suite, SuiteFor(job, !hardware.gpus().empty()));
  if (!hardware.reason().empty()) std::puts(hardware.reason().c_str());
  for (const std::string& note : hardware.Notes(job)) {
    if (note != hardware.reason()) std::fprintf(stderr, "%s\n", note.c_str());
  }
  int failed = 0;
  int warnings = 0;
  const auto warn = [&](const std::string& text) {
    ++warnings;
    Hardware::PrintWarning(text);
  };
  for (const LayerCase& layer : suite.cases) {
    // A device keeps its first failure, so each case gets a new one.
    ASSIGN_OR_RETURN(const std::unique_ptr<Device> device, hardware.OpenOne(job, warn));
    const absl::StatusOr<absl::Duration> time = Check(layer, suite, job, *device);
    failed += time.ok() ? 0 : 1;
    absl::PrintF("%-32s %s\n", layer.name,
                 time.ok()
                     ? absl::StrFormat("ok %9.3f ms a pass", absl::ToDoubleMilliseconds(*time))
                     : absl::StrCat("FAILED: ", time.status().message()));
    std::fflush(stdout);
  }
  absl::PrintF("%d passed, %d failed on %s%s\n", std::ssize(suite.cases) - failed, failed,
               hardware.Description(job),
               warnings == 0 ? "" : ", which took a slower way " + Count(warnings, "time"));
  return failed == 0 ? 0 : kExitFailed;
}

}  // namespace lockstep
