#include "tools/launcher/output.h"

#include "absl/strings/str_replace.h"
#include "base/clock.h"
#include "base/text.h"

namespace lockstep {

JobOutput::JobOutput(const LaunchPlan& plan, std::string run_folder)
    : plan_(plan),
      run_folder_(std::move(run_folder)),
      files_(LogsFolder(run_folder_)),
      streams_(plan.nodes.size()) {}

void JobOutput::Print(Console::Stream stream, std::string line) {
  if (!plan_.invitation)
    files_.Append(std::filesystem::path(JobLogPath(run_folder_)).filename(), line + "\n");
  console_.Print(stream, std::move(line));
}

void JobOutput::WarnOfFiles() {
  if (const std::optional<std::string> problem = files_.TakeProblem())
    Print(Console::Stream::kError, "[launcher] warning: " + Printable(*problem));
}

void JobOutput::Take(int process, bool is_stderr, std::string_view text) {
  files_.Append(absl::StrReplaceAll(plan_.nodes[process].Name(), {{" ", "-"}}) + ".log", text);
  WarnOfFiles();
  Show(process, is_stderr, streams_[process][is_stderr ? 1 : 0].Take(text, MonotonicNow()));
}

void JobOutput::RefreshJobProgress() {
  if (!console_.shows_progress() || status_reads_.size() > 0) return;
  if (next_job_progress_.valid()) job_progress_ = next_job_progress_.get();
  auto line = std::make_shared<std::promise<std::string>>();
  next_job_progress_ = line->get_future();
  status_reads_.Add([line, folder = run_folder_] {
    line->set_value(ProgressLine(ReadJobStatus(folder).value_or(proto::JobStatus())));
  });
}

void JobOutput::EndJobProgress() {
  job_progress_.clear();
  next_job_progress_ = {};
}

void JobOutput::Finish(int process) {
  for (const int stream : {0, 1}) Show(process, stream == 1, streams_[process][stream].Finish());
}

void JobOutput::ShowBars() {
  const absl::Time now = MonotonicNow();
  if (now - bars_shown_at_ < absl::Milliseconds(50)) return;
  bars_shown_at_ = now;
  std::string bars;
  for (int process = 0; process < std::ssize(streams_); ++process) {
    for (const int stream : {0, 1}) {
      StreamLines& lines = streams_[process][stream];
      Show(process, stream == 1, lines.TakeSettled(now));
      if (bars.empty() && !lines.Bars().empty())
        bars = absl::StrCat("[", plan_.nodes[process].Name(), "] ", Printable(lines.Bars()));
    }
  }
  console_.SetProgress(bars.empty() ? job_progress_ : bars);
}

void JobOutput::Show(int process, bool is_stderr, const StreamLines::Lines& lines) {
  for (const std::string& line : lines) Show(process, is_stderr, line);
}

void JobOutput::Show(int process, bool is_stderr, std::string_view line) {
  constexpr size_t kTimeColumns = 9;
  const NodePlan& node = plan_.nodes[process];
  if (node.is_scheduler()) scheduler_lines_.Add(line);
  if (!node.is_users_program && line.starts_with("info:")) return;
  if (plan_.shows_only_program && !is_stderr) {
    if (node.is_users_program) Print(Console::Stream::kOut, Printable(line));
    return;
  }
  std::string text = absl::StrCat("[", node.Name(), "] ", Printable(line));
  const bool is_error = line.starts_with("error: ") ||
                        line.substr(std::min(line.size(), kTimeColumns)).starts_with("error: ");
  if (node.is_scheduler() && is_stderr && is_error && !scheduler_error_) {
    scheduler_error_ = std::move(text);
  } else {
    Print(is_stderr ? Console::Stream::kError : Console::Stream::kOut, std::move(text));
  }
}

void JobOutput::Say(const std::string& line, Console::Stream stream) {
  files_.Append("launcher.log", Printable(line) + "\n");
  Print(plan_.shows_only_program ? Console::Stream::kError : stream,
        "[launcher] " + Printable(line));
}

void JobOutput::Close(const proto::Outcome& outcome) {
  WarnOfFiles();
  if (scheduler_error_) {
    Print(Console::Stream::kError, *scheduler_error_);
  } else if (outcome.exit_status() != 0) {
    Say("error: " + outcome.reason(), Console::Stream::kError);
  }
  if (!files_.Drain(TimeForLastWrites(outcome.exit_status())) && outcome.exit_status() == 0)
    Say("warning: the disk of " + run_folder_ + " has not taken the logs' last lines",
        Console::Stream::kError);
}

}  // namespace lockstep
