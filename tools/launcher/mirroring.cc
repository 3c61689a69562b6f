#include "tools/launcher/mirroring.h"

#include <unistd.h>

#include <cstdlib>

#include "absl/time/clock.h"
#include "base/clock.h"
#include "job/run_folder.h"

namespace lockstep {
namespace {

void Warn(const Mirror& mirror, const absl::Status& status, std::string_view sequel,
          JobOutput& output) {
  output.Say(absl::StrCat("warning: cannot copy to the mirror ", mirror.name(), ": ",
                          status.message(), sequel),
             Console::Stream::kError);
}

void NoteForStatus(const absl::Status& status, const std::string& run_folder) {
  const std::string path = MirrorProblemPath(run_folder);
  if (status.ok()) {
    unlink(path.c_str());
  } else {
    ReplaceFile(path, {{status.message()}}, Durability::kCached).IgnoreError();
  }
}

}  // namespace

Mirroring::Mirroring(Mirror& mirror, std::string run_folder, JobOutput& output)
    : mirror_(mirror),
      run_folder_(std::move(run_folder)),
      output_(output),
      thread_(std::async(std::launch::async, &Mirroring::Run, this)) {}

Mirroring::~Mirroring() {
  is_stopped_ = true;
  if (thread_.wait_for(std::chrono::minutes(1)) == std::future_status::ready) return;
  std::_Exit(ReportAndExitStatus(Failure("the job has ended, and the disk of ", run_folder_,
                                         " or of its mirror has not answered for a minute")));
}

void Mirroring::Run() {
  bool is_failing = false;
  for (absl::Time next = MonotonicNow(); !is_stopped_; absl::SleepFor(absl::Milliseconds(20))) {
    if (MonotonicNow() < next) continue;
    next = MonotonicNow() + absl::Milliseconds(500);
    if (!mirror_.IsBehind(run_folder_)) continue;
    const absl::Status status = mirror_.Update(run_folder_, is_stopped_);
    if (is_stopped_ || absl::IsAborted(status)) continue;
    NoteForStatus(status, run_folder_);
    if (!status.ok()) next = MonotonicNow() + absl::Seconds(is_failing ? 30 : 2);
    if (std::exchange(is_failing, !status.ok()) == !status.ok()) continue;
    if (status.ok()) output_.Say("The mirror " + mirror_.name() + " is up to date again");
    if (!status.ok()) Warn(mirror_, status, "; training goes on, and it is tried again", output_);
  }
}

void Mirroring::CopyOnceMore(Mirror& mirror, const std::string& run_folder, JobOutput& output,
                             const std::atomic<bool>& cancelled) {
  if (!HoldsCheckpoint(run_folder)) {
    output.Say("warning: nothing was mirrored, since the job has no checkpoint",
               Console::Stream::kError);
    return;
  }
  output.Say("Copying the last checkpoint to the mirror " + mirror.name());
  absl::Status status = mirror.Update(run_folder, cancelled);
  // After a failure it sends everything, which mends a mirror that was emptied.
  if (!status.ok() && !cancelled) status = mirror.Update(run_folder, cancelled);
  if (!status.ok() && cancelled) status = Failure("interrupted");
  NoteForStatus(status, run_folder);
  if (!status.ok()) Warn(mirror, status, "", output);
}

}  // namespace lockstep
