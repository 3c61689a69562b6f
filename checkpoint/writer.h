#pragma once

#include "checkpoint/checkpoint.h"
#include "protocol/layout.h"

namespace lockstep {

// Writes one checkpoint, block by block. It is synced and then renamed into place, and only after
// that are old ones removed. Without Commit nothing remains of it. Errors are kept until Commit.
class CheckpointWriter {
 public:
  struct Outcome {
    void Serialize(auto& snapshot) { snapshot(checkpoint, model, manifest, lacks_best); }

    absl::Status checkpoint;
    absl::Status model;        // Of the run's model and its best one, if those were asked for.
    proto::Manifest manifest;  // With its files.
    bool lacks_best = false;   // For a result: best.safetensors is not the manifest's.
  };

  // Without a layout it has only the files that are added. `files` must outlive it.
  CheckpointWriter(FileSystem& files, std::string run_folder, int64_t step,
                   std::optional<Layout> layout, int moments, const Metadata& of_model = {});
  CheckpointWriter(const CheckpointWriter&) = delete;
  ~CheckpointWriter();

  // `values` holds the block and then its moments.
  void Write(int block, std::span<const float> values);

  // A file whose only tensor has no name gets no header.
  void AddFile(const std::string& name, const StoredTensors& tensors,
               const Metadata& metadata = {});
  void Write(const std::string& file, const std::string& tensor, int64_t offset,
             std::string_view bytes);
  // Takes over a file of the checkpoint of `step`, which the manifest must list.
  void ShareFile(int64_t step, const std::string& name);
  // In place of Commit: moves the only file to `name` within the run's folder.
  absl::Status Publish(const std::string& name);

  // An error makes the checkpoint fail, but not the model.
  void Veto(const absl::Status& status) { veto_.Update(status); }

  // With `is_result` the weights also become the run's model, even if there is no room for the
  // rest. With `is_best` they become its best.safetensors.
  Outcome Commit(proto::Manifest manifest, bool is_result, bool is_best = false);

 private:
  struct TensorFile {
    std::string name;
    SafetensorsHeader header;
    absl::StatusOr<std::unique_ptr<FileSystem::File>> file;
  };

  void Put(TensorFile& target, int64_t offset, std::string_view bytes);
  void GiveUp(TensorFile& target, const absl::Status& cause);
  absl::Status Seal(TensorFile& target, proto::Manifest& manifest);
  absl::Status MoveIntoPlace(const proto::Manifest& manifest);
  void Discard(const std::string& checkpoint);
  absl::Status CopyModelTo(const std::string& path);
  absl::Status PublishModel();

  FileSystem& files_;
  const std::string run_folder_;
  const int64_t step_;
  const std::string incomplete_;
  const std::optional<Layout> layout_;
  const int moments_;
  absl::Status status_;
  absl::Status veto_;
  std::vector<TensorFile> tensor_files_;  // The model, and then the optimizer's state if any.
  bool is_in_place_ = false;
};

}  // namespace lockstep
