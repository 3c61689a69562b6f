#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "base/host.h"
#include "base/text.h"
#include "engine/problem.h"
#include "job/environment.h"
#include "job/fields.h"
#include "net/protocol.h"
#include "tools/cli/commands.h"
#include "tools/cli/launch_help.h"
#include "tools/launcher/agent.h"
#include "tools/launcher/background.h"
#include "tools/launcher/launch.h"
#include "tools/launcher/process.h"
#include "tools/launcher/tree.h"

namespace lockstep {
namespace {

using Names = std::vector<std::string>;

struct Subcommand {
  std::string name;
  std::string arguments;
  std::string purpose;
  absl::StatusOr<int> (*run)(const CommandLine&);
  Names flags;
  std::map<std::string, std::string> meanings;  // Of flags that `launch` uses otherwise.
};

absl::StatusOr<int> LaunchCommand(const CommandLine& line) {
  RETURN_IF_ERROR(RestoreFromMirror(line));
  ASSIGN_OR_RETURN(const LaunchPlan plan, LaunchPlan::Of(line));
  RETURN_IF_ERROR(LoadModel(plan.job).status());  // Before any host is troubled.
  return Launch(plan);
}

absl::StatusOr<int> JoinCommand(const CommandLine& line) {
  if (line.rest.size() != 1)
    return BadInput("give one run's folder: lockstep join DIR [-n WORKERS] [-H HOSTS]");
  ASSIGN_OR_RETURN(const LaunchPlan plan, LaunchPlan::ToJoin(line.rest[0], line));
  return Launch(plan);
}

absl::StatusOr<int> LogsCommand(const CommandLine& line) {
  if (line.rest.size() != 1) return BadInput("give one run's folder: lockstep logs DIR");
  RETURN_IF_ERROR(FollowLog(line.rest[0]));
  return 0;
}

absl::StatusOr<int> StopCommand(const CommandLine& line) {
  if (line.rest.size() != 1) return BadInput("give one run's folder: lockstep stop DIR");
  RETURN_IF_ERROR(StopJob(line.rest[0]));
  return 0;
}

absl::StatusOr<int> NodeCommand(const CommandLine& line) {
  const std::string role = Variable("DMLC_ROLE");
  if (role != "scheduler" && role != "server" && role != "worker")
    return BadInput("DMLC_ROLE must be scheduler, server or worker, not ", Quoted(role));
  Names words = {InstalledTree() / "bin" / ("lockstep-" + role)};
  words.insert(words.end(), line.flags.begin(), line.flags.end());
  words.insert(words.end(), line.rest.begin(), line.rest.end());
  execv(words[0].c_str(), Pointers(words).data());
  return SystemFailure("cannot run " + words[0]);
}

absl::StatusOr<int> VersionCommand(const CommandLine& /*line*/) {
  ASSIGN_OR_RETURN(const Tree tree, Tree::Own());
  std::printf("lockstep %s, protocol version %u\n", tree.id.c_str(), kProtocolVersion);
  return 0;
}

Names Joined(std::initializer_list<Names> lists) {
  Names all;
  for (const Names& list : lists) all.insert(all.end(), list.begin(), list.end());
  return all;
}

std::vector<Subcommand> Subcommands() {
  const Names model = {"model",      "num_classes", "dropout",    "network",
                       "num_layers", "top_k",       "image_shape"};
  // The crop flags change how images are scaled, so evaluation takes them as training had them.
  const Names data = {"resize",       "rgb_mean",     "rgb_std",
                      "pad_size",     "random_crop",  "random_resized_crop",
                      "skip_damaged", "label_column", "feature_columns",
                      "window",       "window_label", "csv_separator",
                      "csv_decimal",  "classes"};
  const Names running = {"init_from", "batch_size", "global_batch_size", "device",        "gpus",
                         "dtype",     "fast_math",  "threads",           "data_nthreads", "seed"};
  const std::map<std::string, std::string> of_inference = {
      {"model", "Only for weights that do not describe their model."},
      {"init_from", "A file of weights, in place of RUN."},
      {"data_val", "The data to evaluate on."},
      {"batch_size", "The samples that are computed at a time."},
      {"out", "A .csv or .tsv file gets a table of predictions, and any other an .npy array."}};
  return {
      {"launch", "[-n WORKERS] [-s SERVERS] [-H HOSTS] [FLAGS] [PROGRAM ARGS]",
       "Train. With a PROGRAM, each worker runs that.", LaunchCommand,
       Joined({FlagsOfFile("tools/launcher/launch_plan.cc"),
               FlagsOfFile("tools/launcher/launch.cc"), JobFlagNames()})},
      {"join",
       "DIR [-n WORKERS] [-H HOSTS]",
       "Add workers to the job that runs in DIR, and look after them until it ends.",
       JoinCommand,
       {"num_workers", "hostfile", "ssh_option", "sync_dst_dir", "scheduler_host", "env",
        "env_worker"}},
      {"status",
       "DIR [--json] [--stacks]",
       "Show a job's nodes, their progress, and who waits for whom.",
       StatusCommand,
       {"json", "stacks"}},
      {"logs", "DIR", "Print a job's log, and follow it until the job ends.", LogsCommand, {}},
      {"stop", "DIR", "End the job that runs in DIR, with a checkpoint.", StopCommand, {}},
      {"describe", "--model=MODEL", "Print a model's layers, shapes, parameters and FLOPs.",
       DescribeCommand, Joined({model, {"data_train", "label_train"}, data})},
      {"eval", "RUN --data_val=DATA [--per_class]",
       "Print a trained model's metrics as one JSON line. RUN is a run's folder, or a file of "
       "weights. Its flags for the model and the data are training's, unless you give them.",
       EvalCommand,
       Joined({model, {"data_val", "label_val", "data_val_idx", "per_class"}, running, data}),
       of_inference},
      {"predict", "RUN --data=DATA --out=FILE",
       "Write a trained model's predictions. The flags are as for `eval`.", PredictCommand,
       Joined({model, {"data", "out", "output"}, running, data}), of_inference},
      {"pack",
       "FOLDER_OR_LST OUT.rec",
       "Write images to a .rec file and its .idx.",
       PackCommand,
       {"out", "root", "skip_damaged"},
       {{"out", "The .rec file to write, in place of OUT.rec."}}},
      {"selftest",
       "[--device=cuda] [--dtype=tf32|bfloat16] [--shapes=real]",
       "Hold every layer on this host's device against the reference kernels, and time it.",
       SelftestCommand,
       {"device", "gpus", "dtype", "fast_math", "threads", "shapes", "batch_size", "image_shape"}},
      {"bench", "pushpull [-n WORKERS] [-s SERVERS] [-H HOSTS] --megabytes=X",
       "Time a round of push, SGD with momentum, and pull. `bench machine` gives this host's "
       "limits.",
       BenchCommand,
       Joined(
           {FlagsOfFile("tools/cli/bench.cc"),
            FlagsOfFile("tools/launcher/launch_plan.cc"),
            {"transport", "encrypt", "gc_type", "gc_threshold", "node_timeout", "out", "trace"}})},
      {"node", "[FLAGS]", "Run the scheduler, a server or a worker, as DMLC_ROLE says.",
       NodeCommand, JobFlagNames()},
      {"version", "", "Print this build's identity.", VersionCommand, {}},
  };
}

absl::StatusOr<int> RunSubcommand(const Subcommand& command, std::span<const std::string> words) {
  // Only `launch` is followed by another program's words. Elsewhere flags may come after a folder.
  const bool is_launch = command.name == "launch";
  ASSIGN_OR_RETURN(const CommandLine line,
                   ParseCommandLine(words, command.flags, /*stop_at_first_word=*/is_launch));
  if (!line.help) return command.run(line);
  std::printf(
      "lockstep %s %s\n\n%s\n\n%s", command.name.c_str(), command.arguments.c_str(),
      command.purpose.c_str(),
      (is_launch ? LaunchHelp(command.flags) : FlagHelp(command.flags, command.meanings)).c_str());
  return 0;
}

absl::StatusOr<int> Run(std::span<const std::string> words) {
  const std::string name = words.empty() ? "help" : words[0] == "--version" ? "version" : words[0];
  if (name == "agent") {
    ASSIGN_OR_RETURN(const AgentOptions options, AgentOptions::Parse(words.subspan(1)));
    RETURN_IF_ERROR(RunAgent(options));
    return 0;
  }
  std::string usage;
  Names names;
  for (const Subcommand& command : Subcommands()) {
    if (command.name == name) return RunSubcommand(command, words.subspan(1));
    absl::StrAppend(&usage, "lockstep ", command.name, " ", command.arguments, "\n    ",
                    command.purpose, "\n");
    names.push_back(command.name);
  }
  if (name != "help" && name != "--help" && name != "-h")
    return BadInput("unknown command ", Quoted(name), Suggestion(name, names));
  std::printf("%s\nEach command lists its flags with --help.\n", usage.c_str());
  return words.empty() ? kExitBadInput : 0;
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) {
  lockstep::InitProgram(argv[0]);
  const absl::StatusOr<int> exit_status =
      lockstep::Run(std::vector<std::string>(argv + 1, argv + argc));
  return exit_status.ok() ? *exit_status : lockstep::ReportAndExitStatus(exit_status.status());
}
