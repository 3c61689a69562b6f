#include "checkpoint/writer.h"

#include "absl/strings/strip.h"
#include "job/run_folder.h"
#include "protocol/starting_weights.h"

namespace lockstep {
namespace {

constexpr size_t kCheckpointsKept = 3;

bool HasMoments(const proto::TensorSpec& spec) {
  return spec.kind() >= proto::TensorSpec::WEIGHT && !IsFrozenArray(spec);
}

// PyTorch's BatchNorm keeps this count beside its statistics. A user's program has it as a tensor.
std::optional<std::string> CountBeside(const proto::TensorSpec& spec) {
  std::string_view layer = spec.name();
  if (!spec.has_momentum() || !absl::ConsumeSuffix(&layer, ".running_mean")) return std::nullopt;
  return absl::StrCat(layer, ".num_batches_tracked");
}

}  // namespace

CheckpointWriter::CheckpointWriter(FileSystem& files, std::string run_folder, int64_t step,
                                   std::optional<Layout> layout, int moments,
                                   const Metadata& of_model)
    : files_(files),
      run_folder_(std::move(run_folder)),
      step_(step),
      incomplete_(CheckpointsFolder(run_folder_) + "/incomplete"),
      layout_(std::move(layout)),
      moments_(moments) {
  files_.Remove(incomplete_);
  status_ = files_.MakeFolders(incomplete_);
  if (!layout_) return;
  StoredTensors model;
  StoredTensors state;
  for (const proto::TensorSpec& spec : layout_->tensors()) {
    if (spec.kind() == proto::TensorSpec::METRIC) continue;
    const StoredTensor tensor = {{spec.shape().begin(), spec.shape().end()}};
    model[spec.name()] = tensor;
    for (const std::string& alias : spec.aliases()) model[alias] = tensor;
    if (const auto count = CountBeside(spec)) model[*count] = {{}, {ElementType::kSigned, 8}};
    for (int moment = 1; moment <= moments_ && HasMoments(spec); ++moment)
      state[MomentName(spec.name(), moment)] = tensor;
  }
  AddFile("model.safetensors", model, of_model);
  if (!state.empty()) AddFile("optimizer.safetensors", state);
}

CheckpointWriter::~CheckpointWriter() { files_.Remove(incomplete_); }

void CheckpointWriter::AddFile(const std::string& name, const StoredTensors& tensors,
                               const Metadata& metadata) {
  tensor_files_.push_back(
      {name, SafetensorsHeader(tensors, metadata), files_.Create(incomplete_ + "/" + name)});
  TensorFile& added = tensor_files_.back();
  if (tensors.contains("")) {
    added.header.offsets[""] = 0;
  } else {
    Put(added, 0, added.header.bytes);
  }
}

void CheckpointWriter::Write(const std::string& file, const std::string& tensor, int64_t offset,
                             std::string_view bytes) {
  TensorFile& target = *std::ranges::find(tensor_files_, file, &TensorFile::name);
  Put(target, target.header.offsets.at(tensor) + offset, bytes);
}

void CheckpointWriter::ShareFile(int64_t step, const std::string& name) {
  const std::string path = incomplete_ + "/" + name;
  veto_.Update(files_.Share(CheckpointPath(run_folder_, step) + "/" + name, path));
  veto_.Update(files_.Sync(path));
}

absl::Status CheckpointWriter::Publish(const std::string& name) {
  RETURN_IF_ERROR(status_);
  ASSIGN_OR_RETURN(const std::unique_ptr<FileSystem::File> file, std::move(tensor_files_[0].file));
  RETURN_IF_ERROR(file->Sync());
  const std::filesystem::path path = run_folder_ + "/" + name;
  RETURN_IF_ERROR(files_.MakeFolders(path.parent_path()));
  RETURN_IF_ERROR(files_.Rename(incomplete_ + "/" + tensor_files_[0].name, path));
  for (auto folder = std::filesystem::path(name).parent_path(); !folder.empty();
       folder = folder.parent_path())
    RETURN_IF_ERROR(files_.Sync(run_folder_ / folder));
  return files_.Sync(run_folder_);
}

void CheckpointWriter::GiveUp(TensorFile& target, const absl::Status& cause) {
  target.file = cause;
  files_.Remove(incomplete_ + "/" + target.name);
}

void CheckpointWriter::Put(TensorFile& target, int64_t offset, std::string_view bytes) {
  if (!target.file.ok()) return;
  absl::Status status = (*target.file)->WriteAt(offset, bytes);
  // Where room is short, the weights come first.
  if (TensorFile& last = tensor_files_.back(); !status.ok() && last.file.ok() && &last != &target) {
    GiveUp(last, status);
    status = (*target.file)->WriteAt(offset, bytes);
  }
  if (!status.ok()) GiveUp(target, status);
}

void CheckpointWriter::Write(int block, std::span<const float> values) {
  for (const Layout::Part& part : layout_->PartsOf(block)) {
    const proto::TensorSpec& spec = layout_->tensors()[part.tensor];
    if (spec.kind() == proto::TensorSpec::METRIC) continue;
    const auto put = [&](int array, const std::string& name) {
      TensorFile& target = tensor_files_[array == 0 ? 0 : 1];
      const float* first = &values[array * layout_->BlockValues(block) + part.in_chunk];
      Put(target, target.header.offsets.at(name) + 4 * part.in_tensor,
          {reinterpret_cast<const char*>(first), static_cast<size_t>(4 * part.size)});
    };
    put(0, spec.name());
    for (const std::string& alias : spec.aliases()) put(0, alias);
    if (const auto count = CountBeside(spec))
      Put(tensor_files_[0], tensor_files_[0].header.offsets.at(*count),
          BytesOf(spec.is_frozen() ? int64_t{0} : step_));
    for (int moment = 1; moment <= moments_ && HasMoments(spec); ++moment)
      put(moment, MomentName(spec.name(), moment));
  }
}

absl::Status CheckpointWriter::Seal(TensorFile& target, proto::Manifest& manifest) {
  ASSIGN_OR_RETURN(const std::unique_ptr<FileSystem::File> file, std::move(target.file));
  RETURN_IF_ERROR(file->Sync());
  ASSIGN_OR_RETURN(const proto::Manifest::File found,
                   DescribeFile(files_, incomplete_, target.name));
  const auto listed =
      std::ranges::find(*manifest.mutable_files(), target.name, &proto::Manifest::File::name);
  (listed == manifest.mutable_files()->end() ? *manifest.add_files() : *listed).MergeFrom(found);
  return absl::OkStatus();
}

absl::Status CheckpointWriter::MoveIntoPlace(const proto::Manifest& manifest) {
  ASSIGN_OR_RETURN(const std::unique_ptr<FileSystem::File> file,
                   files_.Create(absl::StrCat(incomplete_, "/", kManifestName)));
  RETURN_IF_ERROR(file->WriteAt(0, ManifestText(manifest)));
  RETURN_IF_ERROR(file->Sync());
  RETURN_IF_ERROR(files_.Sync(incomplete_));
  // The epochs before a checkpoint never run again, so their lines must be safe first.
  RETURN_IF_ERROR(files_.Sync(MetricsPath(run_folder_)));
  RETURN_IF_ERROR(files_.Sync(run_folder_));
  // One of the same step goes on counting, under another name, until this one is safe.
  const std::string path = CheckpointPath(run_folder_, step_);
  const std::string replaced = absl::StrCat(path, kReplacedSuffix);
  if (files_.Exists(path)) {
    Discard(replaced);
    RETURN_IF_ERROR(files_.Rename(path, replaced));
  }
  if (absl::Status status = files_.Rename(incomplete_, path); !status.ok()) {
    files_.Rename(replaced, path).IgnoreError();
    return status;
  }
  is_in_place_ = true;
  RETURN_IF_ERROR(files_.Sync(CheckpointsFolder(run_folder_)));
  Discard(replaced);
  const std::vector<std::string> all = ListCheckpoints(run_folder_, files_);
  for (size_t i = kCheckpointsKept; i < all.size(); ++i) {
    if (all[i] != path) Discard(all[i]);
  }
  return absl::OkStatus();
}

// Renaming comes before removing, so that no checkpoint is ever seen in part.
void CheckpointWriter::Discard(const std::string& checkpoint) {
  if (!files_.Exists(checkpoint)) return;
  const std::string outdated = CheckpointsFolder(run_folder_) + "/outdated";
  files_.Remove(outdated);
  if (files_.Rename(checkpoint, outdated).ok()) files_.Remove(outdated);
}

absl::Status CheckpointWriter::CopyModelTo(const std::string& path) {
  const std::string part = path + ".part";
  files_.Remove(part);
  absl::Status status = files_.Duplicate(
      ModelPath(is_in_place_ ? CheckpointPath(run_folder_, step_) : incomplete_), part);
  if (status.ok()) status = files_.Sync(part);
  if (status.ok()) status = files_.Rename(part, path);
  if (status.ok()) return files_.Sync(run_folder_);
  files_.Remove(part);
  return status;
}

absl::Status CheckpointWriter::PublishModel() {
  if (is_in_place_) return CopyModelTo(ModelPath(run_folder_));
  RETURN_IF_ERROR(files_.Rename(ModelPath(incomplete_), ModelPath(run_folder_)));
  return files_.Sync(run_folder_);
}

CheckpointWriter::Outcome CheckpointWriter::Commit(proto::Manifest manifest, bool is_result,
                                                   bool is_best) {
  Outcome outcome = {status_, status_};
  for (TensorFile& target : tensor_files_) {
    outcome.checkpoint.Update(Seal(target, manifest));
    if (&target == tensor_files_.data()) outcome.model = outcome.checkpoint;
  }
  // A job that resumes from this checkpoint does not write the best weights again.
  const absl::Status best =
      is_best && outcome.model.ok() ? CopyModelTo(BestPath(run_folder_)) : absl::OkStatus();
  outcome.checkpoint.Update(best);
  if (is_best && outcome.model.ok())
    manifest.mutable_tallies()->mutable_best()->set_crc32c(manifest.files(0).crc32c());
  if (is_result && !is_best && manifest.tallies().has_best()) {
    const auto found = DescribeFile(files_, run_folder_, kBestName);
    outcome.lacks_best = !found.ok() || found->crc32c() != manifest.tallies().best().crc32c();
  }
  outcome.checkpoint.Update(veto_);
  if (outcome.checkpoint.ok()) outcome.checkpoint = MoveIntoPlace(manifest);
  outcome.manifest = std::move(manifest);
  if (is_result && outcome.model.ok()) outcome.model = PublishModel();
  outcome.model.Update(best);
  return outcome;
}

}  // namespace lockstep
