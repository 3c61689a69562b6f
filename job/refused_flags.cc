#include "job/refused_flags.h"

#include <map>

namespace lockstep {

std::string_view WhyFlagIsRefused(std::string_view name) {
  constexpr std::string_view kNoCheckpoints =
      "this version writes no checkpoints; start from a finished run's weights with "
      "--init_from=DIR/model.safetensors";
  constexpr std::string_view kNoCompression = "gradients travel as float32; leave the flag out";
  static const std::map<std::string_view, std::string_view> kReasons = {
      {"checkpoint_steps", kNoCheckpoints},
      {"gc_threshold", kNoCompression},
      {"gc_type", kNoCompression},

      {"load_epoch", "start from saved weights with --init_from=FILE"},
      {"max_restarts", "in this version a lost node ends the job"},
      {"max_staleness", "this version has --kv_store=dist_sync only"},
      {"model_prefix", "use --out=DIR, which gets model.safetensors"},
      {"resume", kNoCheckpoints},
      {"test_io", "`lockstep status DIR` shows how long each worker waits for data"},
  };
  const auto reason = kReasons.find(name);
  return reason == kReasons.end() ? "" : reason->second;
}

}  // namespace lockstep
