#pragma once

#include <array>
#include <future>
#include <optional>
#include <string>
#include <vector>

#include "base/console.h"
#include "job/run_folder.h"
#include "tools/launcher/launch_plan.h"
#include "tools/launcher/log_files.h"
#include "tools/launcher/stream_lines.h"

namespace lockstep {

// Keeps all that each node prints in a file under logs/, and shows on the terminal the scheduler's
// log, other nodes' warnings and errors, and all of a user's own program. What it shows is kept in
// job.log. Only Close waits for the disk.
class JobOutput {
 public:
  // `plan` must outlive it.
  JobOutput(const LaunchPlan& plan, std::string run_folder);

  // `process` is the node's place in the plan.
  void Take(int process, bool is_stderr, std::string_view text);
  void Finish(int process);  // Shows an unfinished last line.
  // Keeps the first worker's progress bars on a terminal's last row, or else the job's own. Call it
  // several times a second.
  void ShowBars();
  void RefreshJobProgress();
  void EndJobProgress();
  const LogCount& scheduler_lines() const { return scheduler_lines_; }

  // The launcher's own lines. Thread-safe.
  void Say(const std::string& line, Console::Stream stream = Console::Stream::kOut);

  // Shows why the job has failed, if it has, and waits a while for the logs to be written.
  void Close(const proto::Outcome& outcome);

 private:
  void Show(int process, bool is_stderr, std::string_view line);
  void Show(int process, bool is_stderr, const StreamLines::Lines& lines);
  void Print(Console::Stream stream, std::string line);
  void WarnOfFiles();

  const LaunchPlan& plan_;
  const std::string run_folder_;
  Console console_;
  LogFiles files_;
  std::vector<std::array<StreamLines, 2>> streams_;  // Each node's standard output and error.
  std::optional<std::string> scheduler_error_;       // Held back, to be the last line.
  LogCount scheduler_lines_;
  std::string job_progress_;
  std::future<std::string> next_job_progress_;
  TaskQueue status_reads_;
  absl::Time bars_shown_at_ = absl::InfinitePast();
};

}  // namespace lockstep
