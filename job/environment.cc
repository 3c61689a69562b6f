#include "job/environment.h"

#include <cstdio>
#include <cstdlib>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "base/file.h"
#include "base/host.h"
#include "base/text.h"
#include "job/fields.h"
#include "job/job.h"
#include "job/run_folder.h"

namespace lockstep {
namespace {

constexpr size_t kShortestSecret = 16;

absl::StatusOr<std::string> Required(const char* name) {
  std::string value(absl::StripAsciiWhitespace(Variable(name)));
  if (!value.empty()) return value;
  return BadInput(name, " is not set; start jobs with `lockstep launch`, or see --help");
}

absl::StatusOr<int> Number(const char* name, int lowest, int highest) {
  ASSIGN_OR_RETURN(const std::string text, Required(name));
  int value = 0;
  if (absl::SimpleAtoi(text, &value) && value >= lowest && value <= highest) return value;
  return BadInput(name, " must be a whole number from ", lowest, " to ", highest, ", not ",
                  Quoted(text));
}

void PrintHelp(std::string_view role) {
  std::puts(
      absl::StrCat(
          "lockstep-", role, " [FLAGS]\n\n",
          "One node of a job. `lockstep launch` starts it for you. To start it by hand, set\n"
          "DMLC_PS_ROOT_URI and DMLC_PS_ROOT_PORT to the scheduler's address, DMLC_NUM_WORKER,\n"
          "DMLC_NUM_SERVER, and LOCKSTEP_SECRET or LOCKSTEP_SECRET_FILE. The scheduler's flags\n"
          "describe the job; other nodes need none.\n\n",
          FlagHelp(JobFlagNames()))
          .c_str());
}

absl::StatusOr<int> RunNode(std::string_view role, std::span<const std::string> words,
                            absl::StatusOr<int> (*run)(const NodeOptions&)) {
  ASSIGN_OR_RETURN(const CommandLine line, ParseCommandLine(words, JobFlagNames()));
  if (line.help) {
    PrintHelp(role);
    return 0;
  }
  if (!line.rest.empty()) return BadInput("expected a flag, found ", Quoted(line.rest[0]));
  ASSIGN_OR_RETURN(NodeOptions options, ReadNodeOptions(role));
  if (role == "scheduler") RETURN_IF_ERROR(SettleResume(line, options.job));
  return run(options);
}

}  // namespace

std::string Variable(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): nothing here sets one.
  return value == nullptr ? "" : value;
}

absl::StatusOr<std::string> SecretFromEnvironment() {
  std::string secret = Variable("LOCKSTEP_SECRET");
  if (const std::string path = Variable("LOCKSTEP_SECRET_FILE"); secret.empty() && !path.empty()) {
    ASSIGN_OR_RETURN(const std::string bytes, ReadFile(path, 1 << 16));
    secret = NormalizeText(bytes);
  }
  absl::StripAsciiWhitespace(&secret);
  if (secret.size() < kShortestSecret) {
    return BadInput("the job needs a secret of at least ", kShortestSecret,
                    " characters, the same on every node, in LOCKSTEP_SECRET or in the file that "
                    "LOCKSTEP_SECRET_FILE names");
  }
  return secret;
}

absl::Status SettleResume(const CommandLine& line, proto::Job& job) {
  if (!ResumesIfPossible(line)) return absl::OkStatus();
  if (job.out().empty()) return BadInput("--resume=auto needs --out, the run's folder");
  job.set_resume(HoldsCheckpoint(job.out()));
  if (job.resume() && !WasGiven(job, "resume")) job.add_given("resume");
  return absl::OkStatus();
}

absl::StatusOr<NodeOptions> ReadNodeOptions(std::string_view role) {
  NodeOptions options;
  ASSIGN_OR_RETURN(options.job, JobFromFlags());
  if (const std::string named = Variable("DMLC_ROLE"); !named.empty() && named != role) {
    return BadInput("DMLC_ROLE is ", Quoted(named), ", but this is lockstep-", role,
                    "; `lockstep node` starts the program that DMLC_ROLE names");
  }
  const bool is_scheduler = role == "scheduler";
  ASSIGN_OR_RETURN(options.scheduler_host, Required("DMLC_PS_ROOT_URI"));
  ASSIGN_OR_RETURN(options.scheduler_port,
                   Number("DMLC_PS_ROOT_PORT", is_scheduler ? 0 : 1, 65535));
  const char* rank = role == "worker" ? "DMLC_WORKER_ID" : "DMLC_SERVER_ID";
  if (is_scheduler) {
    ASSIGN_OR_RETURN(options.num_workers, Number("DMLC_NUM_WORKER", 1, kMaxNodes));
    ASSIGN_OR_RETURN(options.num_servers, Number("DMLC_NUM_SERVER", 1, kMaxNodes));
    if (!Variable("LOCKSTEP_WEIGHTS_PORT").empty()) {
      ASSIGN_OR_RETURN(options.weights_port, Number("LOCKSTEP_WEIGHTS_PORT", 1, 65535));
      if (options.weights_port == options.scheduler_port)
        return BadInput("LOCKSTEP_WEIGHTS_PORT must differ from DMLC_PS_ROOT_PORT");
    }
  } else if (!Variable(rank).empty()) {
    ASSIGN_OR_RETURN(options.rank, Number(rank, 0, kMaxNodes - 1));
  }
  options.node_host = Variable("DMLC_NODE_HOST");
  options.interface = Variable("DMLC_INTERFACE");
  options.launched = !Variable("LOCKSTEP_LAUNCHED").empty();
  options.host_label = Variable("LOCKSTEP_HOST");
  ASSIGN_OR_RETURN(options.secret, SecretFromEnvironment());
  return options;
}

int NodeMain(std::string_view role, int argc, char** argv,
             absl::StatusOr<int> (*run)(const NodeOptions&)) {
  InitProgram(argv[0]);
  KeepFreedMemory();
  const std::vector<std::string> words(argv + 1, argv + argc);
  const absl::StatusOr<int> exit_status = RunNode(role, words, run);
  return exit_status.ok() ? *exit_status : ReportAndExitStatus(exit_status.status());
}

}  // namespace lockstep
