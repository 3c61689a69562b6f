#include "scheduler/archive.h"

#include "job/job.h"

namespace lockstep {

void Archive::WatchStartingWeights(const std::string& path) {
  starting_weights_ = FileWatch::Of(path).value_or(nullptr);
  starting_weights_written_at_ = WrittenAt(path);
}

absl::Status Archive::CheckStartingWeights(const Checkpoint& source) const {
  if (source.init_from_written_at == 0 ||
      (starting_weights_ && starting_weights_->IsUntouched() &&
       starting_weights_written_at_ == source.init_from_written_at))
    return absl::OkStatus();
  return Failure(source.manifest.job().init_from(),
                 " has changed since the job began, so its starting weights are gone");
}

BytesRead Archive::Read(const SchedulerEffects::Read& read) {
  const bool lacks_bytes = LacksBytes(*read.source);
  if (lacks_bytes && std::exchange(source_, read.source) != read.source)
    mapped_ = InContext("the scheduler that took over cannot load the weights",
                        MapAgain(*source_, run_folder_, files_));
  absl::Status status = lacks_bytes ? mapped_.status() : absl::OkStatus();
  status.Update(CheckStartingWeights(*read.source));
  if (!status.ok()) return {.status = status};
  const Bytes bytes = read.from_tensors(lacks_bytes ? *mapped_ : read.source->tensors);
  status = CheckStartingWeights(*read.source);
  return status.ok() ? BytesRead{read.generation, read.number, bytes} : BytesRead{.status = status};
}

DiskResult Archive::Do(const SchedulerEffects::DiskWork& work) {
  if (const auto* read = std::get_if<SchedulerEffects::Read>(&work)) return Read(*read);
  if (const auto* write = std::get_if<SchedulerEffects::Write>(&work)) {
    if (writer_) writer_->Write(write->block, write->values.floats());
    return {};
  }
  if (const auto* write = std::get_if<SchedulerEffects::WriteBytes>(&work)) {
    if (writer_) writer_->Write(write->file, write->tensor, write->offset, write->bytes.view());
    return {};
  }
  if (const auto* share = std::get_if<SchedulerEffects::Share>(&work)) {
    if (writer_) writer_->ShareFile(share->step, share->file);
    return {};
  }
  if (const auto* commit = std::get_if<SchedulerEffects::Commit>(&work)) {
    const std::unique_ptr<CheckpointWriter> writer = std::move(writer_);
    if (!writer) return CheckpointWriter::Outcome{absl::AbortedError(""), absl::AbortedError("")};
    if (commit->publishes.empty())
      return writer->Commit(commit->manifest, commit->is_result, commit->is_best);
    return CheckpointWriter::Outcome{.model = writer->Publish(commit->publishes)};
  }
  writer_.reset();
  source_.reset();
  mapped_ = StoredTensors();
  const auto* begin = std::get_if<SchedulerEffects::Begin>(&work);
  if (begin == nullptr) return OpenLatestCheckpoint(run_folder_, files_);
  const proto::Manifest& manifest = begin->manifest;
  writer_ = std::make_unique<CheckpointWriter>(
      files_, run_folder_, manifest.step(),
      begin->has_values ? std::optional(*Layout::Make(manifest.tensors(), manifest.job().slices()))
                        : std::nullopt,
      NumMoments(manifest.job()), begin->of_model);
  for (const auto& [name, tensors] : begin->files) writer_->AddFile(name, tensors);
  return {};
}

}  // namespace lockstep
