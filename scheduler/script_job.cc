#include "scheduler/script_job.h"

#include "job/run_folder.h"
#include "protocol/starting_weights.h"
#include "scheduler/closing.h"

namespace lockstep {
namespace {

using proto::Control;
using proto::Parcel;
using proto::Stand;
using proto::TensorSpec;

Workload TablesOf(const Workload& workload) {
  TensorSpecs tensors;
  *tensors.Add() = workload.layout.tensors()[0];
  for (const TensorSpec& spec : workload.layout.tensors()) {
    if (spec.kind() == TensorSpec::TABLE) *tensors.Add() = spec;
  }
  Workload held = {.layout = *Layout::Make(tensors)};
  held.model.set_kind(proto::Ready::PROGRAM);
  return held;
}

std::shared_ptr<const Checkpoint> WithoutTables(Checkpoint checkpoint, const Layout& layout) {
  for (const TensorSpec& table : layout.tensors()) {
    for (int moment = 0; moment <= 2 && table.kind() == TensorSpec::TABLE; ++moment)
      checkpoint.tensors.erase(moment == 0 ? table.name() : MomentName(table.name(), moment));
  }
  return std::make_shared<const Checkpoint>(std::move(checkpoint));
}

bool IsWithinRunFolder(const std::filesystem::path& name) {
  return name.has_filename() && name.is_relative() && std::ranges::count(name, "..") == 0;
}

}  // namespace

ScriptJob::ScriptJob(Context& context, Losses& losses, const Workload& workload,
                     const Checkpoint& origin, std::vector<std::string> notes)
    : context_(context),
      losses_(losses),
      workload_(workload),
      held_(TablesOf(workload)),
      notes_(std::move(notes)),
      servers_(context, held_, origin, /*moments=*/2),
      source_(origin) {
  log_.Restore(origin.manifest);
  saver_.GoBackTo(origin.manifest);
  saver_.clock().Start(origin, log_.Describe());
}

void ScriptJob::Serialize(Snapshot& snapshot) {
  snapshot(notes_, servers_, crew_, incidents_, log_, saver_, source_, is_opening_, gathers_all_,
           is_closed_, progress_, raised_in_);
  snapshot.Optional(relay_, context_, Relay::Route());
}

void ScriptJob::RepeatLostWork() {
  saver_.RepeatLostWork();
  if (is_opening_) context_.ToDisk(SchedulerEffects::Open());
  servers_.RepeatLostWork();
  relay_.reset();  // Pieces of it may be lost.
}

absl::StatusOr<bool> ScriptJob::OnMessage(const Member& from, const Control& message,
                                          const Bytes& payload) {
  if (from.role == proto::SERVER) {
    // All that a server sends before it has carried out the latest setup is outdated.
    if (message.has_set_up() || !servers_.IsSetUp(from)) return true;
    if (message.has_fetched()) return saver_.OnMessage(from, message, payload);
    return message.has_loaded() && servers_.OnLoaded(message.loaded());
  }
  if (message.has_parcel() || message.has_piece() || message.has_piece_taken())
    return relay_ ? relay_->OnMessage(from, message, payload)
                  : saver_.OnMessage(from, message, payload);
  if (message.has_step_reports()) return log_.AddSteps(message.step_reports());
  if (message.stand().kind() == Stand::RAISED) {
    OnRaise(from, message.stand());
  } else if (message.has_stand()) {
    return crew_.OnStand(from, message.stand());
  } else if (message.has_sample()) {
    crew_.OnSample(from, message.sample());
  } else if (message.has_warning()) {
    incidents_.PassOnWarning(from, message.warning());
  } else {
    return message.has_set_up();
  }
  return true;
}

// A worker's exception may be its own bad luck. But the others take its slices, and if they fare no
// better, a restart would not either.
void ScriptJob::OnRaise(const Member& worker, const Stand& stand) {
  const bool is_member = std::ranges::count(crew_.members(), &worker) > 0;
  if (is_member && crew_.members().size() == 1 &&
      (raised_in_ == stand.call() || Coming().empty())) {
    context_.End(kExitFailed, "every worker's script raised an exception in step ", stand.step(),
                 ": ", stand.doing());
    return;
  }
  if (is_member) raised_in_ = stand.call();
  losses_.Lose(
      worker,
      absl::StrCat(is_member ? "it raised "
                             : "while it caught up, with the finished loops empty, it raised ",
                   stand.doing()),
      kExitFailed, /*may_restart=*/is_member);
}

void ScriptJob::OnGone(const Member& node, std::optional<std::string> account) {
  int64_t slices = 0;
  bool had_work = false;
  if (node.role == proto::SERVER) {
    had_work = servers_.OnGone(node);
  } else {
    if (!crew_.team().members().empty())
      slices = std::ranges::count(log_.PlanOf(crew_.team()).slice_workers(), node.rank);
    had_work = crew_.OnGone(node);
  }
  if (node.role == proto::WORKER || had_work) saver_.OnGone(node);
  if (relay_ && (node.role == proto::SERVER ? had_work : !relay_->OnGone(node))) relay_.reset();
  if (node.role == proto::SERVER && had_work) {
    crew_.Halt();
    for (const Member& worker : context_.roster.workers()) {
      const bool has_state = std::ranges::count(crew_.members(), &worker) > 0;
      if (!has_state || held_.layout.tables().empty()) continue;
      losses_.StartOver(worker);
      crew_.OnGone(worker);
    }
  }
  if (!account && is_closed_) return;
  if (!account) account = node.Description() + " exited with status 0";
  if (had_work) {
    incidents_.NoteLoss(*std::move(account), node, slices);
  } else {
    context_.Warn(*account, "; it had no work, so none is lost");
  }
}

absl::Status ScriptJob::OnDisk(const DiskResult& result) {
  if (const auto* read = std::get_if<BytesRead>(&result)) {
    servers_.OnRead(*read);
    saver_.OnRead(*read);
    if (relay_) relay_->OnRead(*read);
    return absl::OkStatus();
  }
  if (const auto* saved = std::get_if<CheckpointWriter::Outcome>(&result)) {
    if (WasCutOff(*saved))
      (saver_.clock().is_writing() ? progress_.has_checkpoint : progress_.has_file) = false;
    return saver_.OnSaved(*saved);
  }
  const auto& found = std::get<FoundCheckpoint>(result);
  is_opening_ = false;
  source_ = servers_.OnOpened(found);
  const proto::Manifest& manifest = source_->manifest;
  if (found.checkpoint.ok()) saver_.clock().NoteSaved(manifest.step());
  if (std::ranges::none_of(context_.roster.workers(), &Member::is_live)) return absl::OkStatus();
  incidents_.NoteRollback(log_.steps_done(), manifest.step(),
                          std::ranges::count_if(context_.roster.servers(), &Member::is_live));
  context_.Log(
      "No worker holds the job's state, so the script starts again from the checkpoint of step ",
      manifest.step());
  log_.Restore(manifest);
  saver_.GoBackTo(manifest);
  is_closed_ = false;
  return absl::OkStatus();
}

absl::Status ScriptJob::Advance() {
  for (bool goes_on = true; goes_on && !context_.outcome;) {
    ASSIGN_OR_RETURN(goes_on, AdvanceOnce());
  }
  return absl::OkStatus();
}

absl::StatusOr<bool> ScriptJob::AdvanceOnce() {
  if (relay_ || saver_.is_streaming()) return AdvanceTransfer();
  if (context_.interruption && (crew_.members().empty() || !servers_.is_ready())) {
    if (!saver_.is_writing()) context_.End(*context_.interruption);
    return false;
  }
  if (crew_.members().empty()) return FindMembers();
  if (!servers_.is_ready()) return AdvanceServers();
  servers_.Advance();
  RETURN_IF_ERROR(crew_.CheckAgreement());
  if (const Member* missing = crew_.MissingStream()) {
    const std::string problem = absl::StrCat("no other worker has the data of ", missing->Name());
    if (!missing->is_live()) return TooFewNodes(problem);
    incidents_.Wait(problem + ", so the job waits for it");
    crew_.Halt();
  }
  if (!crew_.all_stand()) {
    if (!Wanting(Stand::WANT_JOURNAL).empty() || (NeedsSafeStand() && !crew_.team().must_meet()))
      crew_.Halt();
    return false;
  }
  if (const Crew::Workers laggards = crew_.Laggards(); !laggards.empty()) {
    Deliver(Parcel::RESULT, &crew_.Furthest(), laggards);
    return true;
  }
  const Stand stand = *crew_.StandOf(crew_.leader());
  if (log_.steps_done() < stand.step())
    return false;  // A lost leader's reports come from the others.
  return AttendTo(stand);
}

absl::StatusOr<bool> ScriptJob::AdvanceTransfer() {
  ASSIGN_OR_RETURN(const bool is_done, relay_ ? relay_->Advance() : saver_.Advance());
  if (is_done && !relay_)
    (saver_.clock().is_writing() ? progress_.has_checkpoint : progress_.has_file) = true;
  if (!is_done || !relay_) return is_done;
  const Relay::Route& route = relay_->route();
  for (const Member* taker : route.takers) {
    if (route.order.has_call() && !gathers_all_) incidents_.NoteArrival(*taker);
    crew_.OnParcelSent(*taker, route.order.purpose());
  }
  source_.reset();
  relay_.reset();
  return true;
}

absl::StatusOr<bool> ScriptJob::AdvanceServers() {
  if (!servers_.is_formed()) {
    if (!source_) servers_.OnOpened({absl::NotFoundError("")});  // They have nothing to load.
    ASSIGN_OR_RETURN(const std::optional<proto::Manifest> manifest, servers_.Form(incidents_));
    if (!manifest) return false;
    if (!source_) incidents_.NoteRegrouping(std::ssize(servers_.servers()));
  }
  const bool had_begun = servers_.has_been_ready();
  servers_.Advance();
  if (!had_begun && servers_.is_ready()) log_.LogOpening(notes_);
  return servers_.is_ready();
}

absl::StatusOr<bool> ScriptJob::FindMembers() {
  if (is_opening_) return false;
  if (Coming().empty()) return EndWithoutWorkers();
  if (!source_ || !servers_.has_source()) {
    if (saver_.is_writing()) return false;
    for (const Member& worker : context_.roster.workers()) {
      if (!worker.is_present() || !crew_.HasReplayed(worker)) continue;
      losses_.StartOver(worker);
      crew_.OnGone(worker);
    }
    servers_.Dissolve();
    context_.ToDisk(SchedulerEffects::Open());
    is_opening_ = gathers_all_ = true;
    return false;
  }
  if (!servers_.is_ready()) return AdvanceServers();
  servers_.Advance();
  Crew::Workers takers = Wanting(Stand::WANT_JOURNAL);
  const bool has_state = !source_->manifest.files().empty();
  incidents_.Wait("the job waits for " + ListOfNames(Coming()));
  if (takers.empty() || (!has_state && takers.size() < Coming().size())) return false;
  // The others get a checkpoint's state from the first, as newcomers do.
  if (has_state) takers.resize(1);
  progress_ = {.call = progress_.call + 2,
               .is_logged = source_->manifest.has_script_state(),
               .has_checkpoint = source_->manifest.has_script_state()};
  Deliver(has_state ? Parcel::STATE : Parcel::START, nullptr, std::move(takers));
  return true;
}

absl::StatusOr<bool> ScriptJob::EndWithoutWorkers() {
  const auto left =
      std::ranges::count(context_.roster.workers(), Member::State::kLeft, &Member::state);
  if (saver_.is_writing()) return false;
  if (left > 0 && (is_closed_ || progress_.has_file)) {
    LogClosing(context_);
    context_.End(0, Count(log_.steps_done(), "update"), " in ", DurationText(context_.Elapsed()),
                 "; the model is in ", ModelPath(context_.job.out()));
    return false;
  }
  // Scripts that end with os._exit close no job. The last epoch's checkpoint then has the model.
  if (left == 0 || saver_.clock().saved_step() != log_.steps_done())
    return TooFewNodes("no worker is left");
  if (!source_) {
    context_.ToDisk(SchedulerEffects::Open());
    is_opening_ = true;
    return false;
  }
  if (source_->manifest.step() != log_.steps_done() || source_->manifest.files().empty())
    return TooFewNodes("no worker is left");
  const auto model = std::make_shared<Checkpoint>(*source_);
  std::erase_if(model->tensors,
                [](const auto& named) { return named.first.find(':') != std::string::npos; });
  saver_.Begin({.stored = model}, log_.Describe(), "model.safetensors");
  return true;
}

absl::StatusOr<bool> ScriptJob::AttendTo(const Stand& stand) {
  if (progress_.call != stand.call()) progress_ = {stand.call()};
  ASSIGN_OR_RETURN(const bool mends, MendDrift(stand));
  if (mends) return true;
  if (stand.kind() == Stand::STEP) log_.NotePass(stand);
  if (!IsRound(stand) && !std::exchange(progress_.is_logged, true))
    RETURN_IF_ERROR(log_.OnMeeting(stand));
  if (stand.kind() == Stand::START) is_closed_ = false;
  const bool awaits_disk = stand.needs_checkpoint() || context_.interruption;
  const bool needs_file = stand.kind() == Stand::SAVE || stand.kind() == Stand::CLOSE;
  if (saver_.is_writing() && (awaits_disk || needs_file || IsCheckpointDue(stand))) return false;
  if (IsCheckpointDue(stand)) {
    Save(Parcel::CHECKPOINT);
    return true;
  }
  if (context_.interruption && stand.is_safe()) {
    context_.End(*context_.interruption);
    return false;
  }
  if (ServeNewcomers(stand)) return true;
  // A worker that is on its way may have the rest of its script to do.
  if ((gathers_all_ || stand.kind() == Stand::CLOSE) && stand.is_safe() && !Coming().empty()) {
    incidents_.Wait("the job waits for " + ListOfNames(Coming()));
    return false;
  }
  if (!needs_file || progress_.has_file) return LetGo(stand);
  if (stand.kind() == Stand::SAVE && !IsWithinRunFolder(stand.file()))
    return BadInput(Quoted(stand.file()), " is no name within the run's folder");
  Save(stand.kind() == Stand::SAVE ? Parcel::FILE : Parcel::MODEL,
       stand.kind() == Stand::SAVE ? stand.file() : "model.safetensors");
  return true;
}

absl::StatusOr<bool> ScriptJob::LetGo(const Stand& stand) {
  if (crew_.MissingStream() != nullptr) return false;
  const bool must_meet = NeedsSafeStand() && !stand.is_safe();
  if (crew_.is_halted() || must_meet != crew_.team().must_meet() ||
      std::ssize(crew_.members()) != crew_.team().members_size()) {
    // After a rollback, the work that follows the last step may have been done too.
    const bool starts_over = gathers_all_ && !crew_.team().members().empty();
    const proto::Team& team =
        crew_.FormTeam(must_meet, log_.most_steps_done() + (starts_over ? 1 : 0));
    incidents_.NoteAssignment([](const Member& /*worker*/) { return true; });
    incidents_.Resolve(log_.PlanOf(team));
  }
  gathers_all_ = false;
  if (IsRound(stand)) return false;
  proto::Proceed proceed;
  proceed.set_word(stand.word());
  log_.AddMetricsTo(proceed);
  crew_.Proceed(proceed);
  is_closed_ = stand.kind() == Stand::CLOSE;
  progress_.has_file = false;
  return false;
}

absl::StatusOr<bool> ScriptJob::MendDrift(const Stand& stand) {
  const auto [drifters, tensor] = crew_.Drifters();
  if (drifters.empty()) return false;
  std::vector<std::string> names;
  for (const Member* drifter : drifters) names.push_back(drifter->Name());
  const std::string finding =
      absl::StrCat("after ", Count(stand.step(), "step"), ", ", tensor, " differs between ",
                   crew_.leader().Name(), " and ", ListOfNames(names));
  if (stand.remedy() == Stand::STOP)
    return BadInput(finding,
                    "; outside the loops over slices every worker must change the model alike, "
                    "with nothing that depends on its rank or its slices");
  if (stand.remedy() == Stand::WARN_AND_ADOPT)
    incidents_.PassOnWarning(
        crew_.leader(), absl::StrCat(tensor, " differs on ", ListOfNames(names),
                                     "; whenever it does, this worker's model and optimizer win"));
  Relay::Route route = {.giver = &crew_.leader(), .takers = drifters};
  route.order.set_purpose(Parcel::STATE);
  relay_.emplace(context_, std::move(route));
  return true;
}

bool ScriptJob::ServeNewcomers(const Stand& stand) {
  const bool gives_state = stand.is_safe() || crew_.MissingStream() != nullptr;
  Crew::Workers takers = Wanting(Stand::WANT_JOURNAL);
  const bool is_journal = !takers.empty();
  if (!is_journal && gives_state) takers = Wanting(Stand::WANT_STATE);
  if (takers.empty()) return false;
  crew_.Halt();
  Deliver(is_journal ? Parcel::JOURNAL : Parcel::STATE, &crew_.leader(), std::move(takers));
  return true;
}

bool ScriptJob::IsCheckpointDue(const Stand& stand) const {
  if (!stand.is_safe() || progress_.has_checkpoint) return false;
  const CheckpointClock& clock = saver_.clock();
  if (stand.kind() == Stand::CLOSE || context_.interruption)
    return clock.saved_step() != stand.step();
  return stand.needs_checkpoint() || clock.IsDueByCount(stand.step()) ||
         clock.IsDueByTime(stand.step()) ||
         (stand.kind() == Stand::END_EPOCH && clock.IsDueAtEpochEnd() && !saver_.is_writing());
}

bool ScriptJob::NeedsSafeStand() const {
  return !is_closed_ && (context_.interruption || !Wanting(Stand::WANT_STATE).empty() ||
                         (saver_.clock().IsDueByTime(log_.steps_done()) && !saver_.is_writing()));
}

Crew::Workers ScriptJob::Wanting(Stand::Kind kind) const {
  Crew::Workers workers = crew_.Wanting(kind);
  std::erase_if(workers, [&](const Member* worker) { return !servers_.IsSetUp(*worker); });
  return workers;
}

std::vector<std::string> ScriptJob::Coming() const {
  std::vector<std::string> names;
  for (const Member& worker : context_.roster.workers()) {
    if (worker.is_live() &&
        !std::ranges::binary_search(crew_.members(), worker.rank, {}, &Member::rank))
      names.push_back(worker.Name());
  }
  return names;
}

void ScriptJob::Deliver(Parcel::Purpose purpose, const Member* giver, Crew::Workers takers) {
  Relay::Route route = {.giver = giver, .takers = std::move(takers)};
  route.order.set_purpose(purpose);
  if (purpose == Parcel::START || purpose == Parcel::STATE) {
    route.order.set_call(progress_.call);
    // The log may be a step ahead, if only a lost worker had finished the round in hand.
    route.order.set_step(giver != nullptr ? crew_.StandOf(*giver)->step() : log_.steps_done());
  }
  if (giver == nullptr) route.stored = WithoutTables(*source_, held_.layout);
  relay_.emplace(context_, std::move(route));
}

void ScriptJob::Save(Parcel::Purpose purpose, std::string file) {
  Relay::Route route = {.giver = &crew_.leader()};
  route.order.set_purpose(purpose);
  saver_.Begin(std::move(route), log_.Describe(), std::move(file));
}

void ScriptJob::AddToStatus(proto::JobStatus& status) const {
  log_.AddToStatus(status);
  if (crew_.is_halted() && !is_closed_)
    status.set_state(
        NameOf(crew_.team().members().empty() ? JobState::kStarting : JobState::kRecovering));
  saver_.clock().AddToStatus(status);
}

}  // namespace lockstep
