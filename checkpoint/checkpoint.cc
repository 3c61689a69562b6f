#include "checkpoint/checkpoint.h"

#include <google/protobuf/io/tokenizer.h>
#include <google/protobuf/text_format.h>

#include <algorithm>

#include "absl/crc/crc32c.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/text.h"
#include "job/run_folder.h"

namespace lockstep {
namespace {

constexpr std::string_view kMagic = "lockstep-checkpoint";
constexpr std::string_view kFolderPrefix = "step-";

std::string ChecksumText(std::string_view bytes) {
  return absl::StrFormat("crc32c=%08x", static_cast<uint32_t>(absl::ComputeCrc32c(bytes)));
}

class Silence : public google::protobuf::io::ErrorCollector {
  void RecordError(int /*line*/, int /*column*/, std::string_view /*message*/) override {}
};

absl::StatusOr<proto::Manifest> ReadManifest(const std::string& folder) {
  ASSIGN_OR_RETURN(const std::string text,
                   ReadFile(absl::StrCat(folder, "/", kManifestName), 64 << 20));
  return ParseManifest(text);
}

absl::StatusOr<Checkpoint> Open(const std::string& folder) {
  Checkpoint checkpoint;
  ASSIGN_OR_RETURN(checkpoint.manifest, ReadManifest(folder));
  for (const proto::Manifest::File& expected : checkpoint.manifest.files()) {
    ASSIGN_OR_RETURN(const proto::Manifest::File found, DescribeFile(folder, expected.name()));
    if (found.bytes() != expected.bytes())
      return BadInput(expected.name(), " has ", found.bytes(), " bytes and should have ",
                      expected.bytes());
    if (found.crc32c() != expected.crc32c())
      return BadInput(expected.name(), " fails its checksum");
    ASSIGN_OR_RETURN(const Bytes bytes, MapFile(folder + "/" + expected.name()));
    ASSIGN_OR_RETURN(StoredTensors tensors, InContext(expected.name(), ParseSafetensors(bytes)));
    checkpoint.tensors.merge(tensors);
  }
  return checkpoint;
}

absl::Status NoCheckpoint(const std::string& run_folder, const std::string& damage) {
  return BadInput("cannot resume: ", run_folder, " holds no checkpoint",
                  damage.empty() ? "" : " that is whole; " + damage);
}

std::string Damage(const std::string& folder, const absl::Status& status) {
  return absl::StrCat("the checkpoint ", folder, " is damaged (", status.message(), ")");
}

// One of a later format is not damaged, and must not be passed over.
bool IsTooNew(const absl::Status& status) { return absl::IsUnimplemented(status); }

}  // namespace

std::string CheckpointPath(const std::string& run_folder, int64_t step) {
  return absl::StrFormat("%s/%s%09d", CheckpointsFolder(run_folder), kFolderPrefix, step);
}

std::vector<std::string> ListCheckpoints(const std::string& run_folder) {
  std::vector<std::pair<int64_t, std::string>> found;
  std::error_code error;
  for (const auto& entry :
       std::filesystem::directory_iterator(CheckpointsFolder(run_folder), error)) {
    const std::string name = entry.path().filename();
    if (int64_t step = 0; name.starts_with(kFolderPrefix) &&
                          absl::SimpleAtoi(name.substr(kFolderPrefix.size()), &step))
      found.emplace_back(step, entry.path());
  }
  std::ranges::sort(found, std::greater());
  std::vector<std::string> paths;
  for (auto& [step, path] : found) paths.push_back(std::move(path));
  return paths;
}

std::string ManifestText(const proto::Manifest& manifest) {
  std::string body;
  google::protobuf::TextFormat::PrintToString(manifest, &body);
  return absl::StrCat(kMagic, " ", kCheckpointFormat, " ", ChecksumText(body), "\n", body);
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
  google::protobuf::TextFormat::Parser parser;
  Silence silence;
  parser.RecordErrorsTo(&silence);
  parser.SetRecursionLimit(16);
  if (!parser.ParseFromString(parts.second, &manifest) || manifest.step() < 0 ||
      manifest.course().epoch() < 0 || manifest.course().first_step() > manifest.step() ||
      manifest.job().num_shards() < 1 || (manifest.files().empty() && manifest.step() > 0))
    return BadInput("its manifest makes no sense");
  return manifest;
}

absl::StatusOr<proto::Manifest::File> DescribeFile(const std::string& folder,
                                                   const std::string& name) {
  constexpr int64_t kBlockBytes = 1 << 20;
  ASSIGN_OR_RETURN(const RandomAccessFile file, RandomAccessFile::Open(folder + "/" + name));
  absl::crc32c_t checksum{0};
  for (int64_t offset = 0; offset < file.size(); offset += kBlockBytes) {
    ASSIGN_OR_RETURN(const std::string bytes, file.Read(offset, kBlockBytes));
    checksum = absl::ExtendCrc32c(checksum, bytes);
  }
  proto::Manifest::File description;
  description.set_name(name);
  description.set_bytes(file.size());
  description.set_crc32c(static_cast<uint32_t>(checksum));
  return description;
}

FoundCheckpoint OpenLatestCheckpoint(const std::string& run_folder) {
  FoundCheckpoint found;
  std::vector<std::string> damaged;
  for (const std::string& folder : ListCheckpoints(run_folder)) {
    found.checkpoint = Open(folder);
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
    std::error_code error;
    std::filesystem::remove_all(damaged[i] + ".damaged", error);
    std::filesystem::rename(damaged[i], damaged[i] + ".damaged", error);
    absl::StrAppend(&found.warnings[i], "; it is set aside, and that of step ",
                    found.checkpoint->manifest.step(), " is used");
  }
  return found;
}

absl::StatusOr<proto::Manifest> LatestManifest(const std::string& run_folder) {
  std::string damage;
  for (const std::string& folder : ListCheckpoints(run_folder)) {
    absl::StatusOr<proto::Manifest> manifest = ReadManifest(folder);
    if (IsTooNew(manifest.status()))
      return BadInput("cannot resume from ", folder, ": ", manifest.status().message());
    if (manifest.ok()) return manifest;
    if (damage.empty()) damage = Damage(folder, manifest.status());
  }
  return NoCheckpoint(run_folder, damage);
}

}  // namespace lockstep
