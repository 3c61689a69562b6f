#pragma once

#include <array>

#include "checkpoint/checkpoint.h"
#include "kvstore/layout.h"

namespace lockstep {

// Writes one checkpoint, block by block. It is synced and then renamed into place, and only after
// that are old ones removed. Without Commit nothing remains of it. Errors are kept until Commit.
class CheckpointWriter {
 public:
  struct Outcome {
    absl::Status checkpoint;
    absl::Status model;  // Of the run's model.safetensors, if that was asked for.
  };

  // Without a layout it is only a manifest.
  CheckpointWriter(std::string run_folder, int64_t step, std::optional<Layout> layout, int moments);
  CheckpointWriter(const CheckpointWriter&) = delete;
  ~CheckpointWriter();

  // `values` holds the block and then its moments.
  void Write(int block, std::span<const float> values);

  // An error makes the checkpoint fail, but not the model.
  void Veto(const absl::Status& status) { veto_.Update(status); }

  // With `is_result` the weights also become the run's model, even if there is no room for the
  // rest.
  Outcome Commit(proto::Manifest manifest, bool is_result);

 private:
  struct File {
    std::string name;
    absl::StatusOr<SafetensorsWriter> writer;
  };

  absl::Status Seal(File& file, proto::Manifest& manifest) const;
  absl::Status MoveIntoPlace(const proto::Manifest& manifest) const;
  absl::Status PublishModel(const std::string& from, bool may_move) const;

  const std::string run_folder_;
  const int64_t step_;
  const std::string part_;
  const std::optional<Layout> layout_;
  const int moments_;
  absl::Status status_;
  absl::Status veto_;
  std::vector<File> files_;  // The model, and then the optimizer's state if it has any.
};

}  // namespace lockstep
