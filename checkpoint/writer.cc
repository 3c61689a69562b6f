#include "checkpoint/writer.h"

#include "absl/strings/strip.h"
#include "job/run_folder.h"
#include "kvstore/starting_weights.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr size_t kCheckpointsKept = 3;

// PyTorch's BatchNorm keeps this count beside its statistics. A user's program has it as a tensor.
std::optional<std::string> CountBeside(const proto::TensorSpec& spec) {
  std::string_view layer = spec.name();
  if (!spec.has_momentum() || !absl::ConsumeSuffix(&layer, ".running_mean")) return std::nullopt;
  return absl::StrCat(layer, ".num_batches_tracked");
}

absl::Status Rename(const std::string& from, const std::string& to) {
  return std::rename(from.c_str(), to.c_str()) == 0 ? absl::OkStatus()
                                                    : SystemFailure("cannot write " + to);
}

void Remove(const std::string& path) {
  std::error_code error;
  fs::remove_all(path, error);
}

}  // namespace

CheckpointWriter::CheckpointWriter(std::string run_folder, int64_t step,
                                   std::optional<Layout> layout, int moments)
    : run_folder_(std::move(run_folder)),
      step_(step),
      part_(CheckpointsFolder(run_folder_) + "/incomplete"),
      layout_(std::move(layout)),
      moments_(moments) {
  Remove(part_);
  status_ = MakeFolders(part_);
  if (!layout_) return;
  StoredTensors model;
  StoredTensors state;
  for (const proto::TensorSpec& spec : layout_->tensors()) {
    if (spec.kind() == proto::TensorSpec::METRIC) continue;
    const StoredTensor tensor = {{spec.shape().begin(), spec.shape().end()}};
    model[spec.name()] = tensor;
    for (const std::string& alias : spec.aliases()) model[alias] = tensor;
    if (const auto count = CountBeside(spec)) model[*count] = {{}, {ElementType::kSigned, 8}};
    for (int moment = 1; moment <= moments_ && spec.kind() >= proto::TensorSpec::WEIGHT; ++moment)
      state[MomentName(spec.name(), moment)] = tensor;
  }
  files_.push_back({"model.safetensors", SafetensorsWriter::Make(ModelPath(part_), model)});
  if (!state.empty())
    files_.push_back({"optimizer.safetensors",
                      SafetensorsWriter::Make(part_ + "/optimizer.safetensors", state)});
}

CheckpointWriter::~CheckpointWriter() { Remove(part_); }

void CheckpointWriter::Write(int block, std::span<const float> values) {
  const auto put = [&](size_t file, const std::string& name, int64_t offset,
                       std::string_view bytes) {
    absl::StatusOr<SafetensorsWriter>& writer = files_[file].writer;
    if (!writer.ok()) return;
    absl::Status status = writer->Write(name, offset, bytes);
    // Where room is short, the weights come first.
    if (!status.ok() && files_.back().writer.ok() && &files_.back() != &files_[file]) {
      files_.back().writer = status;
      status = writer->Write(name, offset, bytes);
    }
    if (!status.ok()) writer = status;
  };
  for (const Layout::Part& part : layout_->PartsOf(block)) {
    const proto::TensorSpec& spec = layout_->tensors()[part.tensor];
    if (spec.kind() == proto::TensorSpec::METRIC) continue;
    const auto array = [&](int number) {
      return std::string_view(reinterpret_cast<const char*>(
                                  &values[number * layout_->BlockValues(block) + part.in_chunk]),
                              4 * part.size);
    };
    put(0, spec.name(), 4 * part.in_tensor, array(0));
    for (const std::string& alias : spec.aliases()) put(0, alias, 4 * part.in_tensor, array(0));
    if (const auto count = CountBeside(spec)) put(0, *count, 0, BytesOf(step_));
    for (int moment = 1; moment <= moments_ && spec.kind() >= proto::TensorSpec::WEIGHT; ++moment)
      put(1, MomentName(spec.name(), moment), 4 * part.in_tensor, array(moment));
  }
}

absl::Status CheckpointWriter::Seal(File& file, proto::Manifest& manifest) const {
  RETURN_IF_ERROR(file.writer.status());
  RETURN_IF_ERROR(file.writer->Commit());
  ASSIGN_OR_RETURN(*manifest.add_files(), DescribeFile(part_, file.name));
  return absl::OkStatus();
}

absl::Status CheckpointWriter::MoveIntoPlace(const proto::Manifest& manifest) const {
  RETURN_IF_ERROR(ReplaceFile(absl::StrCat(part_, "/", kManifestName), {{ManifestText(manifest)}}));
  RETURN_IF_ERROR(
      Sync(MetricsPath(run_folder_)));  // The epochs before a checkpoint never run again.
  const std::string path = CheckpointPath(run_folder_, step_);
  // Renaming comes before removing, so that no checkpoint is ever seen in part.
  const std::string old = CheckpointsFolder(run_folder_) + "/outdated";
  Remove(old);
  if (Exists(path)) RETURN_IF_ERROR(Rename(path, old));
  if (absl::Status status = Rename(part_, path); !status.ok()) {
    Rename(old, path).IgnoreError();
    return status;
  }
  RETURN_IF_ERROR(Sync(CheckpointsFolder(run_folder_)));
  Remove(old);
  const std::vector<std::string> all = ListCheckpoints(run_folder_);
  for (size_t i = kCheckpointsKept; i < all.size(); ++i) {
    if (all[i] != path && Rename(all[i], old).ok()) Remove(old);
  }
  return absl::OkStatus();
}

// A copy can be edited without harm to the checkpoint. A link needs neither room nor time.
absl::Status CheckpointWriter::PublishModel(const std::string& from, bool may_move) const {
  constexpr uintmax_t kLargestCopyBytes = 1 << 30;
  const std::string model = ModelPath(run_folder_);
  const std::string part = may_move ? from : model + ".part";
  if (!may_move) {
    std::error_code error;
    Remove(part);
    if (fs::file_size(from, error) > kLargestCopyBytes || !fs::copy_file(from, part, error)) {
      Remove(part);
      fs::create_hard_link(from, part, error);
    }
    if (error && !fs::copy_file(from, part, error)) {
      Remove(part);
      return Failure("cannot write ", model, ": ", error.message());
    }
  }
  RETURN_IF_ERROR(Sync(part));
  RETURN_IF_ERROR(Rename(part, model));
  return Sync(run_folder_);
}

CheckpointWriter::Outcome CheckpointWriter::Commit(proto::Manifest manifest, bool is_result) {
  Outcome outcome = {status_, status_};
  for (File& file : files_) {
    outcome.checkpoint.Update(Seal(file, manifest));
    if (&file == files_.data()) outcome.model = outcome.checkpoint;
  }
  outcome.checkpoint.Update(veto_);
  if (outcome.checkpoint.ok()) outcome.checkpoint = MoveIntoPlace(manifest);
  if (is_result && outcome.model.ok()) {
    const bool is_in_place = !Exists(part_);
    outcome.model = PublishModel(
        ModelPath(is_in_place ? CheckpointPath(run_folder_, step_) : part_), !is_in_place);
  }
  return outcome;
}

}  // namespace lockstep
