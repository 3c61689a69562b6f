#include "scheduler/script_saver.h"

#include "protocol/starting_weights.h"

namespace lockstep {
namespace {

using proto::Parcel;

constexpr const char* kModelFile = "model.safetensors";
constexpr const char* kMomentsFile = "optimizer.safetensors";

// What is not a checkpoint has only one file.
std::string FileOf(const Parcel::Tensor& tensor) {
  return tensor.has_file() ? tensor.file() : kModelFile;
}

}  // namespace

void ScriptSaver::GoBackTo(const proto::Manifest& manifest) {
  last_ = manifest;
  clock_.GoBackTo(manifest.step());
}

void ScriptSaver::Begin(Relay::Route route, proto::Manifest manifest, std::string file) {
  manifest_ = std::move(manifest);
  manifest_.set_has_script_state(true);
  file_ = std::move(file);
  cut_before_ = clock_.last_cut();
  if (file_.empty()) clock_.NoteCut(manifest_.step());
  for (const proto::Manifest::File& earlier : last_.files()) {
    if (earlier.checksums().empty() || !file_.empty()) continue;
    Parcel::LastingFile& lasting = *route.order.add_lasting_files();
    lasting.set_name(earlier.name());
    *lasting.mutable_checksums() = earlier.checksums();
  }
  cut_.Clear();
  window_ = BlockWindow();
  relay_.emplace(context_, ToTheDisk(std::move(route)));
}

Relay::Route ScriptSaver::ToTheDisk(Relay::Route route) {
  route.on_parcel = [this](const Parcel& parcel) { return OnParcel(parcel); };
  route.on_piece = [this](const Parcel::Tensor& tensor, int64_t offset, Bytes bytes) {
    context_.ToDisk(SchedulerEffects::WriteBytes{FileOf(tensor), tensor.name(), offset, bytes});
  };
  return route;
}

void ScriptSaver::Serialize(Snapshot& snapshot) {
  snapshot(clock_, last_, is_publishing_, manifest_, file_, cut_, window_, cut_before_);
  snapshot.Optional(relay_, context_, ToTheDisk({}));
}

void ScriptSaver::RepeatLostWork() {
  clock_.RepeatLostWork();
  if (is_publishing_) context_.ToDisk(SchedulerEffects::Commit());
  if (!relay_) return;
  if (file_.empty()) clock_.NoteCutOff();
  GiveUp();
}

void ScriptSaver::GiveUp() {
  relay_.reset();
  clock_.GoBackTo(cut_before_);
}

absl::Status ScriptSaver::OnParcel(const Parcel& parcel) {
  std::map<std::string, StoredTensors> files = {{kModelFile, {}}};
  for (const Parcel::Tensor& tensor : parcel.tensors()) {
    if (tensor.has_file() && (!file_.empty() || !tensor.file().ends_with(".safetensors") ||
                              tensor.file().find('/') != std::string::npos))
      return Failure("a worker has named the file ", Quoted(tensor.file()), " for a checkpoint");
    ASSIGN_OR_RETURN(files[FileOf(tensor)][tensor.name()], StoredTensorOf(tensor));
  }
  if (parcel.has_table_moments() && !tables_.tables().empty()) {
    cut_.set_generation(parcel.generation());
    cut_.set_step(manifest_.step());
    cut_.set_moments(file_.empty() ? std::clamp(parcel.table_moments(), 0, 2) : 0);
    proto::Control message;
    *message.mutable_cut() = cut_;
    servers_.SendToAll(message);
    window_ = BlockWindow(tables_.num_blocks() - tables_.num_chunks());
    manifest_.mutable_skipped_updates()->Resize(static_cast<int>(tables_.tables().size()), 0);
    for (auto table = static_cast<int>(tables_.tables().begin); table < tables_.tables().end;
         ++table) {
      const proto::TensorSpec& spec = tables_.tensors()[table];
      const StoredTensor rows = files[kModelFile][spec.name()] = {{spec.shape(0), spec.shape(1)}};
      for (int moment = 1; moment <= cut_.moments(); ++moment)
        files[kMomentsFile][MomentName(spec.name(), moment)] = rows;
    }
  }
  context_.ToDisk(SchedulerEffects::Begin{manifest_, /*has_values=*/false, files});
  for (const Parcel::LastingFile& lasting : parcel.lasting_files()) {
    proto::Manifest::File& listed = *manifest_.add_files();
    const auto earlier =
        std::ranges::find(last_.files(), lasting.name(), &proto::Manifest::File::name);
    if (files.contains(lasting.name())) {
      listed.set_name(lasting.name());
      *listed.mutable_checksums() = lasting.checksums();
    } else if (earlier != last_.files().end()) {
      listed = *earlier;
      context_.ToDisk(SchedulerEffects::Share{last_.step(), lasting.name()});
    } else {
      return Failure("a worker has left out ", Quoted(lasting.name()), ", which no checkpoint has");
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<bool> ScriptSaver::Advance() {
  ASSIGN_OR_RETURN(const bool is_given, relay_->Advance());
  while (const std::optional<int> number =
             context_.disk_has_room() ? window_.Next() : std::nullopt) {
    const int block = tables_.num_chunks() + *number;
    context_.Send(servers_.ServerOf(block).peer).set_fetch(block);
  }
  if (!is_given || !window_.done()) return false;
  relay_.reset();
  is_publishing_ = !file_.empty();
  if (is_publishing_) {
    context_.ToDisk(SchedulerEffects::Commit{.publishes = file_});
  } else {
    clock_.Commit({manifest_});
  }
  return true;
}

absl::StatusOr<bool> ScriptSaver::OnMessage(const Member& from, const proto::Control& message,
                                            const Bytes& payload) {
  if (!relay_) return true;
  if (!message.has_fetched()) return relay_->OnMessage(from, message, payload);
  return message.fetched().generation() != cut_.generation() || OnBlock(message.fetched(), payload);
}

bool ScriptSaver::OnBlock(const proto::Block& block, const Bytes& payload) {
  if (!Range{tables_.num_chunks(), tables_.num_blocks()}.Contains(block.number())) return false;
  const Layout::Part part = tables_.PartsOf(block.number())[0];
  if (std::ssize(payload.floats()) != part.size * (1 + cut_.moments()) ||
      block.skipped_updates_size() != 1 || !window_.Finish(block.number() - tables_.num_chunks()))
    return false;
  manifest_.set_skipped_updates(static_cast<int>(part.tensor - tables_.tables().begin),
                                block.skipped_updates(0));
  const std::string& name = tables_.tensors()[part.tensor].name();
  for (int array = 0; array <= cut_.moments(); ++array) {
    context_.ToDisk(SchedulerEffects::WriteBytes{
        array == 0 ? kModelFile : kMomentsFile, array == 0 ? name : MomentName(name, array),
        4 * part.in_tensor, payload.Part(4 * array * part.size, 4 * part.size)});
  }
  return true;
}

void ScriptSaver::OnGone(const Member& node) {
  if (relay_ && (node.role != proto::WORKER || !relay_->OnGone(node))) GiveUp();
}

absl::Status ScriptSaver::OnSaved(const CheckpointWriter::Outcome& outcome) {
  if (std::exchange(is_publishing_, false))
    return outcome.model.ok() || WasCutOff(outcome) ? absl::OkStatus()
                                                    : Failure(outcome.model.message());
  clock_.OnSaved(outcome, /*is_routine=*/!context_.interruption);
  if (WasCutOff(outcome)) clock_.GoBackTo(cut_before_);
  // A failure may be that of a lasting file, so the next checkpoint shares none.
  last_ = outcome.checkpoint.ok() ? outcome.manifest : proto::Manifest();
  return absl::OkStatus();
}

}  // namespace lockstep
