#include "job/refused_flags.h"

#include <map>

namespace lockstep {

std::string_view WhyFlagIsRefused(std::string_view name) {
  static const std::map<std::string_view, std::string_view> kReasons = {
      {"initializer",
       "weights are drawn as PyTorch's layers draw theirs, from --seed; for others, give "
       "--init_from=FILE"},
      {"load_epoch",
       "go on from the last checkpoint with --resume, or start from saved weights with "
       "--init_from=FILE"},
      {"loss", "the loss is always reported; it and the metrics are set in the model file"},
      {"min_random_aspect_ratio",
       "--max_random_aspect_ratio=A reaches from 1 - A to 1 + A, and --random_resized_crop from "
       "3/4 to 4/3"},
      {"model_prefix", "use --out=DIR, which gets model.safetensors"},
      {"nnodes", "list the hosts in a file, give it with -H, and launch once for all of them"},
      {"nproc_per_node", "-n is the number of workers on all hosts together"},
      {"test_io", "`lockstep status DIR` shows how long each worker waits for data"},
      {"warmup_strategy", "with --warmup_epochs the rate always rises linearly"},
  };
  const auto reason = kReasons.find(name);
  return reason == kReasons.end() ? "" : reason->second;
}

}  // namespace lockstep
