#include "scheduler/startup.h"

#include "absl/strings/str_join.h"
#include "job/job.h"
#include "job/resume.h"
#include "job/run_folder.h"
#include "protocol/starting_weights.h"
#include "scheduler/collective_job.h"
#include "scheduler/key_job.h"
#include "scheduler/memory_check.h"
#include "scheduler/native_passes.h"
#include "scheduler/opening.h"
#include "scheduler/script_job.h"
#include "scheduler/training.h"

namespace lockstep {
namespace {

void ShareOutDevices(const Roster& roster, proto::Job& job) {
  if (job.threads() == 0) {
    job.set_threads(roster.ThreadsPerWorker());
    for (const Member& worker : roster.workers()) {
      if (worker.ready->most_threads() > 0)
        job.set_threads(std::min(job.threads(), worker.ready->most_threads()));
    }
  }
  if (WasGiven(job, "slices") || job.resume()) return;
  int64_t devices = 0;
  for (const Member& worker : roster.workers())
    devices += std::max<int64_t>(1, std::ssize(roster.GpusOf(worker, job)));
  job.set_slices(static_cast<int>(std::min<int64_t>(devices, kMaxSlices)));
}

absl::Status CheckStoredShapes(const Layout& layout, const StoredTensors& stored) {
  for (const proto::TensorSpec& spec : layout.tensors()) {
    for (int moment = 0; moment <= 2 && spec.kind() != proto::TensorSpec::METRIC; ++moment) {
      const auto tensor = stored.find(moment == 0 ? spec.name() : MomentName(spec.name(), moment));
      if (tensor == stored.end() ? moment == 0
                                 : !std::ranges::equal(tensor->second.shape, spec.shape()))
        return BadInput("cannot resume: the checkpoint's files lack ", spec.name(), " ",
                        ShapeText(spec.shape()));
    }
  }
  return absl::OkStatus();
}

bool IsPast(const proto::Manifest& manifest, int num_epochs) {
  const proto::Cursor& cursor = manifest.course();
  const bool has_begun_epoch = cursor.pass() > 0 || manifest.step() > cursor.first_step();
  return cursor.epoch() + (has_begun_epoch ? 1 : 0) > num_epochs;
}

// Its files have only weights and moments. The script gets the rest as two further tensors.
void AddWhatFormat1Lacks(const std::string& metrics, Checkpoint& checkpoint) {
  const proto::Manifest& manifest = checkpoint.manifest;
  if (manifest.files().empty() || manifest.has_script_state()) return;
  const proto::Cursor& cursor = manifest.course();
  std::vector<int64_t> place = {cursor.epoch(), cursor.pass(), cursor.first_step(),
                                cursor.train_samples(), manifest.step()};
  place.insert(place.end(), manifest.skipped_updates().begin(), manifest.skipped_updates().end());
  checkpoint.tensors["lockstep:place"] = {
      {std::ssize(place)}, {ElementType::kSigned, 8}, Bytes::Own(place)};
  checkpoint.tensors["lockstep:metrics"] = {
      {std::ssize(metrics)}, {ElementType::kUnsigned, 1}, Bytes::Own(metrics)};
}

}  // namespace

void Startup::OnGone(const Member& /*node*/, std::optional<std::string> account) {
  if (account)
    context_.Warn(*account,
                  programs_.AreRanks() ? "" : "; training has not begun, and waits for it");
}

// A user's program need not use the servers at all. But they must be there to be told of the end.
absl::Status Startup::Advance() {
  if (std::ranges::none_of(context_.roster.workers(), &Member::is_live) &&
      std::ranges::all_of(context_.roster.servers(), &Member::is_present)) {
    context_.End(0, "every worker's program has exited with status 0",
                 programs_.WarnOfIndependentCopies() ? ", but each ran by itself" : "");
  }
  return absl::OkStatus();
}

void Startup::AddToStatus(proto::JobStatus& status) const {
  status.set_state(NameOf(JobState::kStarting));
}

absl::StatusOr<std::unique_ptr<JobKind>> Startup::StartIfReady() {
  const auto is_ready = [](const Member& node) {
    return node.state == Member::State::kLeft ||
           (node.is_present() && (node.ready || node.address));
  };
  const auto first = std::ranges::find_if(context_.roster.workers(), &Member::is_present);
  if (first == context_.roster.workers().end() ||
      !std::ranges::all_of(context_.roster.nodes(), is_ready))
    return nullptr;
  const bool has_ranks = std::ranges::any_of(context_.roster.workers(), [](const Member& worker) {
    return worker.is_present() && worker.ready->kind() == proto::Ready::COLLECTIVES;
  });
  started_ = has_ranks ? proto::Ready::COLLECTIVES : first->ready->kind();
  if (has_ranks) return CollectiveJob::Start(context_, programs_);
  return started_ == proto::Ready::KEYS ? KeyJob::Start(context_, *first) : StartTraining();
}

std::unique_ptr<JobKind> Startup::Blank() {
  if (started_ == proto::Ready::COLLECTIVES)
    return std::make_unique<CollectiveJob>(context_, programs_);
  if (started_ == proto::Ready::KEYS) return std::make_unique<KeyJob>(context_);
  return MakeTraining({}, {});
}

std::unique_ptr<JobKind> Startup::MakeTraining(const Checkpoint& origin,
                                               std::vector<std::string> notes) {
  if (workload_.model.kind() == proto::Ready::NATIVE)
    return std::make_unique<Training>(context_, workload_, origin, std::move(notes));
  return std::make_unique<ScriptJob>(context_, losses_, workload_, origin, std::move(notes));
}

absl::StatusOr<std::unique_ptr<JobKind>> Startup::StartTraining() {
  const proto::Job& job = context_.job;
  ASSIGN_OR_RETURN(workload_, Workload::Of(job, context_.roster));
  if (files_.resumed) RETURN_IF_ERROR(workload_.CheckResumes(job, files_.resumed->manifest));
  Checkpoint origin = std::exchange(files_.resumed, std::nullopt).value_or(Checkpoint());
  const bool is_native = workload_.model.kind() == proto::Ready::NATIVE;
  RETURN_IF_ERROR(is_native ? NativePasses(context_, workload_).Check() : AdoptFlagsOfScript());
  ShareOutDevices(context_.roster, context_.job);
  ASSIGN_OR_RETURN(workload_.layout, Layout::Make(workload_.model.tensors(), job.slices()));
  if (is_native) RETURN_IF_ERROR(CheckMemory(context_.roster, job, workload_.layout));
  if (is_native) DescribeModel();

  std::vector<std::string> notes;
  if (job.resume())
    notes.push_back(absl::StrCat("Resuming from the checkpoint of step ", origin.manifest.step(),
                                 ", in epoch ", origin.manifest.course().epoch(),
                                 files_.changes.empty() ? "" : "; ",
                                 absl::StrJoin(files_.changes, "; ")));
  if (is_native && job.resume() && IsPast(origin.manifest, job.num_epochs()))
    context_.Warn("the checkpoint is past --num_epochs=", job.num_epochs(),
                  ", so nothing is trained: the model is the checkpoint's, with all of its ",
                  Count(origin.manifest.step(), "update"), ", and these flags do not reproduce it");
  if (!origin.tensors.empty()) {
    if (!origin.manifest.has_script_state())
      RETURN_IF_ERROR(CheckStoredShapes(workload_.layout, origin.tensors));
  } else if (!job.init_from().empty()) {
    origin.tensors = std::exchange(files_.starting_weights, {});
    origin.init_from_written_at = files_.starting_weights_written_at;
    *origin.manifest.mutable_job() = job;
    *origin.manifest.mutable_tensors() = workload_.layout.tensors();
    ASSIGN_OR_RETURN(const std::vector<std::string> left_out,
                     InContext(job.init_from(), FitWeights(workload_.layout.tensors(),
                                                           job.num_classes() > 0, origin.tensors)));
    notes.insert(notes.end(), left_out.begin(), left_out.end());
  }
  if (!is_native) AddWhatFormat1Lacks(std::exchange(files_.metrics, {}), origin);
  return MakeTraining(origin, std::move(notes));
}

void Startup::DescribeModel() {
  const proto::Description description =
      DescriptionOf(context_.job, files_.model_text, workload_.model.fields());
  workload_.metadata = {{kDescriptionKey, DescriptionText(description)}};
  const std::vector<std::string> differences =
      DifferencesInPreprocessing(files_.starting_description, description);
  if (files_.starting_description.has_format() && !differences.empty())
    context_.Warn(context_.job.init_from(),
                  " was trained with other preprocessing: ", absl::StrJoin(differences, "; "));
}

absl::Status Startup::AdoptFlagsOfScript() {
  if (context_.job.dtype() == "tf32")
    return BadInput(
        "--dtype=tf32 is for Lockstep's own worker; a PyTorch script calls "
        "torch.set_float32_matmul_precision(\"high\")");
  if (context_.job.dtype() == "bfloat16")
    return BadInput(
        "--dtype=bfloat16 is for Lockstep's own worker; a PyTorch script uses torch.autocast");
  if (workload_.model.is_strict() && context_.job.kv_store() == "dist_async")
    return BadInput(
        "lockstep.torch.Job keeps its workers in step, so it cannot run with "
        "--kv_store=dist_async");
  WarnOfFlagsThatScriptsIgnore(context_, workload_.model.is_strict());
  if (!context_.job.resume()) return AdoptFlags(workload_.model.job(), context_.job);
  ASSIGN_OR_RETURN(const ResumedJob resumed,
                   ResumeJob(context_.job, workload_.model.job(), context_.roster.first_workers()));
  context_.job = resumed.job;
  files_.changes.insert(files_.changes.end(), resumed.changes.begin(), resumed.changes.end());
  return absl::OkStatus();
}

}  // namespace lockstep
