#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/safetensors.h"
#include "checkpoint/file_system.h"
#include "proto/checkpoint.pb.h"

namespace lockstep {

// Finds and reads the checkpoints in a run's folder. docs/recovery.md has the format.

inline constexpr int kCheckpointFormat = 2;  // The latest.
inline constexpr std::string_view kManifestName = "manifest";
// On the name of a checkpoint while another of the same step takes its place.
inline constexpr std::string_view kReplacedSuffix = ".replaced";

struct Checkpoint {
  proto::Manifest manifest;
  StoredTensors tensors;  // Weights and moments. They point into mapped files.
  // If the manifest has no files and the tensors are those of its --init_from: that file's time.
  int64_t init_from_written_at = 0;
};

// Whether its tensors have only their shapes and types, as in a scheduler that has taken over.
bool LacksBytes(const Checkpoint& checkpoint);
// Returns them with their bytes. Fails unless the files are still the same.
absl::StatusOr<StoredTensors> MapAgain(const Checkpoint& checkpoint, const std::string& run_folder,
                                       FileSystem& files);

struct FoundCheckpoint {
  absl::StatusOr<Checkpoint> checkpoint;
  std::vector<std::string> warnings;  // One for each that is damaged.
};

// The newest that is whole. Damaged ones are renamed, so that they count no longer.
FoundCheckpoint OpenLatestCheckpoint(const std::string& run_folder,
                                     FileSystem& files = FileSystem::Real());

// The newest manifest that is whole. It changes nothing, and does not check the other files.
absl::StatusOr<proto::Manifest> LatestManifest(const std::string& run_folder);

// When a file was last written, or 0 if it is not there.
int64_t WrittenAt(const std::string& path);

std::string CheckpointPath(const std::string& run_folder, int64_t step);
// The paths of a run's checkpoints, the newest first.
std::vector<std::string> ListCheckpoints(const std::string& run_folder,
                                         FileSystem& files = FileSystem::Real());

std::string ManifestText(const proto::Manifest& manifest);
absl::StatusOr<proto::Manifest> ParseManifest(std::string_view text);

// Reads the whole file.
absl::StatusOr<proto::Manifest::File> DescribeFile(FileSystem& files, const std::string& folder,
                                                   const std::string& name);

}  // namespace lockstep
