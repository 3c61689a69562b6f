#include "tools/cli/launch_help.h"

#include <array>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "job/command_line.h"

namespace lockstep {
namespace {

constexpr std::string_view kExamples = R"(Examples
  lockstep launch -n 2
  lockstep launch -n 2 --model=resnet18 --num_classes=3 --data_train=photos/ --val_split=0.2
  lockstep launch --model=lstm --data_train=sales.csv --window=14 --standardize --optimizer=adam
  lockstep launch -n 8 -H hosts --out=runs/a python train.py
  lockstep launch -n 8 -H hosts --out=runs/a --resume python train.py
)";

constexpr auto kGroups = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"The flags that matter most",
     "num_workers hostfile model num_classes data_train data_val val_split num_epochs batch_size "
     "optimizer lr out"},
    {"The model", "init_from freeze dropout top_k network num_layers"},
    {"Data",
     "standardize shuffle uneven label_train label_val data_train_idx data_val_idx skip_damaged "
     "num_examples data_nthreads benchmark"},
    {"Tables and series",
     "label_column classes feature_columns window window_label csv_separator csv_decimal"},
    {"Images",
     "image_shape resize rgb_mean rgb_std pad_size random_crop random_mirror random_resized_crop "
     "min_random_scale max_random_scale max_random_aspect_ratio max_random_rotate_angle "
     "max_random_shear_ratio max_random_h max_random_s max_random_l"},
    {"Training",
     "global_batch_size slices seed keep_best patience mom wd beta1 beta2 epsilon lr_schedule "
     "lr_step_epochs lr_factor warmup_epochs clip_gradient clip_norm"},
    {"Devices", "device gpus threads dtype fast_math"},
    {"Gradients and the network",
     "num_servers kv_store max_staleness gc_type gc_threshold transport encrypt"},
    {"Checkpoints and faults",
     "resume checkpoint_steps mirror max_restarts node_timeout start_timeout step_timeout"},
    {"The log", "detach disp_batches trace"},
});

}  // namespace

std::string LaunchHelp(std::vector<std::string> flags) {
  std::string help(kExamples);
  for (const auto& [heading, list] : kGroups) {
    const std::vector<std::string> names = absl::StrSplit(list, ' ');
    for (const std::string& name : names) std::erase(flags, name);
    absl::StrAppend(&help, "\n", heading, "\n", FlagHelp(names));
  }
  return absl::StrCat(help, "\nHosts and launching\n", FlagHelp(flags));
}

}  // namespace lockstep
