#include "checkpoint/checkpoint.h"

#include <google/protobuf/text_format.h>

#include <algorithm>

#include "absl/crc/crc32c.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/text.h"
#include "checkpoint/silent_parser.h"
#include "job/run_folder.h"
#include "protocol/starting_weights.h"

namespace lockstep {
namespace {

constexpr std::string_view kMagic = "lockstep-checkpoint";

std::string ChecksumText(std::string_view bytes) {
  return absl::StrFormat("crc32c=%08x", static_cast<uint32_t>(absl::ComputeCrc32c(bytes)));
}

absl::StatusOr<proto::Manifest> ReadManifest(FileSystem& files, const std::string& folder) {
  ASSIGN_OR_RETURN(const Bytes text, files.Map(absl::StrCat(folder, "/", kManifestName)));
  if (text.size() > 64 << 20) return BadInput("its manifest is larger than 64 MiB");
  return ParseManifest(text.view());
}

absl::StatusOr<Checkpoint> Open(FileSystem& files, const std::string& folder) {
  Checkpoint checkpoint;
  ASSIGN_OR_RETURN(checkpoint.manifest, ReadManifest(files, folder));
  for (const proto::Manifest::File& expected : checkpoint.manifest.files()) {
    ASSIGN_OR_RETURN(const proto::Manifest::File found,
                     DescribeFile(files, folder, expected.name()));
    if (found.bytes() != expected.bytes())
      return BadInput(expected.name(), " has ", found.bytes(), " bytes and should have ",
                      expected.bytes());
    if (found.crc32c() != expected.crc32c())
      return BadInput(expected.name(), " fails its checksum");
    ASSIGN_OR_RETURN(const Bytes bytes, files.Map(folder + "/" + expected.name()));
    ASSIGN_OR_RETURN(StoredTensors tensors, InContext(expected.name(), ParseSafetensors(bytes)));
    checkpoint.tensors.merge(tensors);
  }
  return checkpoint;
}

// A read that fails once is no proof of damage.
template <typename Read>
auto WithRetries(const Read& read) {
  constexpr int kAttempts = 3;
  auto result = read();
  for (int attempt = 1; attempt < kAttempts && !result.ok(); ++attempt) result = read();
  return result;
}

absl::Status NoCheckpoint(const std::string& run_folder, const std::string& damage) {
  return BadInput("cannot resume: ", run_folder, " holds no checkpoint",
                  damage.empty() ? "" : " that is whole; " + damage);
}

std::string Damage(const std::string& folder, const absl::Status& status) {
  return absl::StrCat("the checkpoint ", folder, " is damaged (", status.message(), ")");
}

absl::StatusOr<StoredTensors> StartingWeightsOf(const Checkpoint& checkpoint) {
  const proto::Job& job = checkpoint.manifest.job();
  ASSIGN_OR_RETURN(StoredTensors tensors, ReadWeightsFile(job.init_from()));
  if (WrittenAt(job.init_from()) != checkpoint.init_from_written_at)
    return Failure(job.init_from(), " has changed since the job began");
  RETURN_IF_ERROR(
      FitWeights(checkpoint.manifest.tensors(), job.num_classes() > 0, tensors).status());
  return tensors;
}

absl::StatusOr<StoredTensors> TensorsOf(const proto::Manifest& manifest,
                                        const std::string& run_folder, FileSystem& files) {
  const std::string path = CheckpointPath(run_folder, manifest.step());
  const std::string folder = files.Exists(path) ? path : absl::StrCat(path, kReplacedSuffix);
  const absl::StatusOr<Checkpoint> found = WithRetries([&] { return Open(files, folder); });
  if (!found.ok()) return Failure(Damage(path, found.status()));
  if (!std::ranges::equal(found->manifest.files(), manifest.files(), {},
                          &proto::Manifest::File::crc32c, &proto::Manifest::File::crc32c))
    return Failure("the checkpoint ", path, " has changed");
  return found->tensors;
}

// One of a later format is not damaged, and must not be passed over.
bool IsTooNew(const absl::Status& status) { return absl::IsUnimplemented(status); }

}  // namespace

int64_t WrittenAt(const std::string& path) {
  std::error_code error;
  const std::filesystem::file_time_type time = std::filesystem::last_write_time(path, error);
  return error ? 0 : time.time_since_epoch().count();
}

std::string CheckpointPath(const std::string& run_folder, int64_t step) {
  return absl::StrFormat("%s/%s%09d", CheckpointsFolder(run_folder), kCheckpointPrefix, step);
}

std::vector<std::string> ListCheckpoints(const std::string& run_folder, FileSystem& files) {
  std::vector<std::pair<int64_t, std::string>> found;
  for (const std::string& name : files.List(CheckpointsFolder(run_folder))) {
    std::string_view number = absl::StripSuffix(name, kReplacedSuffix);
    if (int64_t step = 0; absl::ConsumePrefix(&number, kCheckpointPrefix) &&
                          absl::SimpleAtoi(number, &step) && step >= 0)
      found.emplace_back(-step, CheckpointsFolder(run_folder) + "/" + name);
  }
  std::ranges::sort(found);
  std::vector<std::string> paths;
  for (auto& [step, path] : found) paths.push_back(std::move(path));
  return paths;
}

std::string ManifestText(const proto::Manifest& manifest) {
  std::string body;
  google::protobuf::TextFormat::PrintToString(manifest, &body);
  return absl::StrCat(kMagic, " ", manifest.has_script_state() ? 2 : 1, " ", ChecksumText(body),
                      "\n", body);
}

absl::StatusOr<proto::Manifest> ParseManifest(std::string_view text) {
  // An editor, or a copy through another system, may have changed the ends of its lines.
  std::string normal;
  for (const std::string_view line :
       absl::StrSplit(NormalizeText(text), '\n', absl::SkipWhitespace()))
    absl::StrAppend(&normal, absl::StripTrailingAsciiWhitespace(line), "\n");
  const std::pair<std::string_view, std::string_view> parts =
      absl::StrSplit(normal, absl::MaxSplits('\n', 1));
  const std::vector<std::string_view> words = absl::StrSplit(parts.first, ' ', absl::SkipEmpty());
  int format = 0;
  if (words.size() != 3 || words[0] != kMagic || !absl::SimpleAtoi(words[1], &format) || format < 1)
    return BadInput("its manifest does not start with '", kMagic, " FORMAT CHECKSUM'");
  if (words[2] != ChecksumText(parts.second)) return BadInput("its manifest fails its checksum");
  if (format > kCheckpointFormat)
    return absl::UnimplementedError(absl::StrCat(
        "it has format ", format, ", and this Lockstep reads up to format ", kCheckpointFormat));
  proto::Manifest manifest;
  if (!ParseSilently(parts.second, manifest) || manifest.step() < 0 ||
      manifest.course().epoch() < 0 || manifest.course().first_step() > manifest.step() ||
      manifest.job().num_shards() < 1 || (manifest.files().empty() && manifest.step() > 0))
    return BadInput("its manifest makes no sense");
  return manifest;
}

absl::StatusOr<proto::Manifest::File> DescribeFile(FileSystem& files, const std::string& folder,
                                                   const std::string& name) {
  proto::Manifest::File description;
  description.set_name(name);
  absl::crc32c_t checksum{0};
  RETURN_IF_ERROR(files.Scan(folder + "/" + name, [&](std::string_view bytes) {
    checksum = absl::ExtendCrc32c(checksum, bytes);
    description.set_bytes(description.bytes() + std::ssize(bytes));
  }));
  description.set_crc32c(static_cast<uint32_t>(checksum));
  return description;
}

FoundCheckpoint OpenLatestCheckpoint(const std::string& run_folder, FileSystem& files) {
  FoundCheckpoint found;
  std::vector<std::string> damaged;
  for (const std::string& folder : ListCheckpoints(run_folder, files)) {
    found.checkpoint = WithRetries([&] { return Open(files, folder); });
    if (IsTooNew(found.checkpoint.status()))
      return {BadInput("cannot resume from ", folder, ": ", found.checkpoint.status().message())};
    if (found.checkpoint.ok()) break;
    found.warnings.push_back(Damage(folder, found.checkpoint.status()));
    damaged.push_back(folder);
  }
  if (!found.checkpoint.ok()) {
    found.checkpoint = NoCheckpoint(run_folder, damaged.empty() ? "" : found.warnings[0]);
    return found;
  }
  for (size_t i = 0; i < damaged.size(); ++i) {
    files.Remove(damaged[i] + ".damaged");
    files.Rename(damaged[i], damaged[i] + ".damaged").IgnoreError();
    absl::StrAppend(&found.warnings[i], "; it is set aside, and that of step ",
                    found.checkpoint->manifest.step(), " is used");
  }
  return found;
}

bool LacksBytes(const Checkpoint& checkpoint) {
  return std::ranges::any_of(checkpoint.tensors, [](const auto& named) {
    return std::ssize(named.second.bytes) < named.second.size_bytes();
  });
}

absl::StatusOr<StoredTensors> MapAgain(const Checkpoint& checkpoint, const std::string& run_folder,
                                       FileSystem& files) {
  const proto::Manifest& manifest = checkpoint.manifest;
  ASSIGN_OR_RETURN(StoredTensors found, manifest.files().empty()
                                            ? StartingWeightsOf(checkpoint)
                                            : TensorsOf(manifest, run_folder, files));
  StoredTensors tensors = checkpoint.tensors;
  for (auto& [name, tensor] : tensors) {
    if (tensor.bytes.empty()) tensor.bytes = found[name].bytes;
    if (std::ssize(tensor.bytes) != tensor.size_bytes()) return Failure(name, " has changed");
  }
  return tensors;
}

absl::StatusOr<proto::Manifest> LatestManifest(const std::string& run_folder) {
  std::string damage;
  for (const std::string& folder : ListCheckpoints(run_folder)) {
    absl::StatusOr<proto::Manifest> manifest =
        WithRetries([&] { return ReadManifest(FileSystem::Real(), folder); });
    if (IsTooNew(manifest.status()))
      return BadInput("cannot resume from ", folder, ": ", manifest.status().message());
    if (manifest.ok()) return manifest;
    if (damage.empty()) damage = Damage(folder, manifest.status());
  }
  return NoCheckpoint(run_folder, damage);
}

}  // namespace lockstep
