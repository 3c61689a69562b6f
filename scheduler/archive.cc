#include "scheduler/archive.h"

#include "job/job.h"

namespace lockstep {

void Archive::Do(const SchedulerEffects::DiskWork& work) {
  if (const auto* write = std::get_if<SchedulerEffects::Write>(&work)) {
    writer_->Write(write->block, write->values.floats());
  } else if (const auto* begin = std::get_if<SchedulerEffects::Begin>(&work)) {
    writer_.reset();
    const proto::Manifest& manifest = begin->manifest;
    writer_ = std::make_unique<CheckpointWriter>(
        run_folder_, manifest.step(),
        begin->has_values ? std::optional(*Layout::Make(manifest.tensors())) : std::nullopt,
        NumMoments(manifest.job()));
  } else {
    task_ = std::async(std::launch::async, [this, work] {
      std::variant<CheckpointWriter::Outcome, FoundCheckpoint> result;
      if (const auto* commit = std::get_if<SchedulerEffects::Commit>(&work))
        result = writer_->Commit(commit->manifest, commit->is_result);
      writer_.reset();
      if (std::holds_alternative<SchedulerEffects::Open>(work))
        result = OpenLatestCheckpoint(run_folder_);
      is_done_ = true;
      done_.Raise();
      return result;
    });
  }
}

void Archive::Report(SchedulerCore& core, absl::Time now, SchedulerEffects& effects) {
  if (!is_done_.exchange(false)) return;
  auto result = task_.get();
  done_.Clear();
  if (auto* found = std::get_if<FoundCheckpoint>(&result)) {
    core.OnOpened(std::move(*found), now, effects);
  } else {
    core.OnSaved(std::get<CheckpointWriter::Outcome>(result), now, effects);
  }
}

}  // namespace lockstep
