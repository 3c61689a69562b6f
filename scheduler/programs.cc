#include "scheduler/programs.h"

#include <algorithm>

#include "base/text.h"
#include "job/job.h"
#include "job/run_folder.h"

namespace lockstep {
namespace {

using proto::ProgramNote;

constexpr absl::Time kNever = absl::InfiniteFuture();
// News of one host may be this much later than that of another.
constexpr absl::Duration kTimeForNews = absl::Milliseconds(500);
constexpr absl::Duration kTimeToExit = absl::Seconds(3);
// From their start, for programs to import Lockstep or begin with torch.distributed.
constexpr absl::Duration kTimeToShowKind = absl::Seconds(10);
constexpr std::string_view kWhatFrameworksNeed =
    "On CPUs, Accelerate needs cpu=True, and Hugging Face's Trainer use_cpu=True";

const auto& ProgramRanks(const Roster& roster) {
  return roster.Find(proto::LAUNCHER, 0)->registration.program_ranks();
}

}  // namespace

std::string RankNames(const std::vector<int>& ranks) {
  std::vector<std::string> numbers;
  for (const int rank : ranks) numbers.push_back(absl::StrCat(rank));
  return (ranks.size() == 1 ? "rank " : "ranks ") + ListOfNames(numbers);
}

Programs::Programs(Context& context)
    : context_(context), programs_(context.roster.first_workers()), started_at_(context.now) {}

bool Programs::are_watched() const {
  return context_.kind->may_have_ranks() &&
         std::ssize(ProgramRanks(context_.roster)) == std::ssize(programs_);
}

bool Programs::UsesLockstep() const { return imports_lockstep_ || joined_at_ != kNever; }

bool Programs::UsesDistributed() const {
  return std::ranges::any_of(programs_, &Program::has_begun_init) || UsesOwnBackEnd();
}

bool Programs::UsesOwnBackEnd() const {
  return std::ranges::any_of(context_.roster.workers(), [](const Member& worker) {
    return worker.ready && worker.ready->kind() == proto::Ready::COLLECTIVES;
  });
}

bool Programs::AreRanks() const {
  return context_.kind->may_have_ranks() &&
         (UsesDistributed() || (are_watched() && !UsesLockstep()));
}

bool Programs::MayRestartRanks() const {
  return are_watched() && AreRanks() && WasGiven(context_.job, "max_restarts") &&
         restarts_ < context_.job.max_restarts() && !interruption_;
}

absl::Time Programs::ExpectedSince() const {
  return are_watched() ? joined_at_ : absl::InfinitePast();
}

bool Programs::AreStillRunning() const {
  return are_watched() && !std::ranges::all_of(programs_, &Program::has_exited);
}

int Programs::RankOf(const Member& worker) const {
  if (worker.ready && worker.ready->has_torch_rank()) return worker.ready->torch_rank();
  return are_watched() ? ProgramRanks(context_.roster)[worker.rank] : worker.rank;
}

void Programs::OnNote(const Member& worker, const ProgramNote& note) {
  Program& program = programs_[worker.rank];
  const absl::Time now = context_.now;
  switch (note.kind()) {
    case ProgramNote::STARTED:
      program = {.pid = note.pid()};
      break;
    case ProgramNote::PYTHON:  // Perhaps the next one of a shell script.
      program = {program.pid, /*is_python=*/true, program.has_begun_init};
      break;
    case ProgramNote::IMPORTS_LOCKSTEP:
      imports_lockstep_ = true;
      break;
    case ProgramNote::INIT_BEGINS:
      program.has_begun_init = true;
      program.in_init_since = now;
      program.ending_since = program.raised_at = kNever;
      program.exception.clear();
      break;
    case ProgramNote::PYTHON_HAS_EXITED:  // What started it may go on, or try again.
      program.raised_at = kNever;
      break;
    case ProgramNote::INIT_ENDS:
      program.in_init_since = kNever;
      break;
    case ProgramNote::HAS_PEERS:
      has_peers_ = true;
      break;
    case ProgramNote::SEES_ONE_PROCESS:
      program.sees_one_process = true;
      break;
    case ProgramNote::RAISED:
      program.raised_at = std::min(program.raised_at, now);
      [[fallthrough]];
    default:
      if (!note.text().empty()) program.exception = note.text().substr(0, 2000);
      program.ending_since = std::min(program.ending_since, now);
  }
}

void Programs::OnFailure(const Member& worker, const proto::Outcome& how) {
  Program& program = programs_[worker.rank];
  if (program.failure) return;
  program.failure = how;
  // A process that ends without notice has closed its connections a moment before.
  if (program.ending_since == kNever) program.ending_since = context_.now - kTimeForNews;
  failing_since_ = std::min(failing_since_, context_.now);
}

void Programs::OnKilled(const Member& worker, const proto::Outcome& how) {
  programs_[worker.rank].was_killed_early = !UsesLockstep();
  OnFailure(worker, how);
}

bool Programs::AreAllFailuresEarlyKills() const {
  return is_failing() && !common_failure_ && !interruption_ && !UsesDistributed() &&
         std::ranges::all_of(programs_, [](const Program& program) {
           return !program.failure || program.was_killed_early;
         });
}

std::vector<std::pair<int, proto::Outcome>> Programs::TakeKilledWorkers() {
  std::vector<std::pair<int, proto::Outcome>> killed;
  if (!AreAllFailuresEarlyKills() || AreRanks()) return killed;
  for (int worker = 0; worker < std::ssize(programs_); ++worker) {
    if (const std::optional<proto::Outcome> how = programs_[worker].failure) {
      killed.emplace_back(worker, *how);
      programs_[worker] = {};
    }
  }
  failing_since_ = kNever;
  return killed;
}

void Programs::Fail(std::string_view reason) {
  if (!common_failure_) common_failure_ = {context_.now, OutcomeOf(kExitFailed, reason)};
  failing_since_ = std::min(failing_since_, context_.now);
}

bool Programs::PassOn(const proto::Outcome& interruption) {
  const int signal = interruption.exit_status() - 128;
  const Member* launcher = context_.roster.Find(proto::LAUNCHER, 0);
  if (signal <= 0 || interruption_ || !are_watched() || !AreRanks() || !launcher->is_present() ||
      std::ranges::none_of(programs_, &Program::is_running))
    return false;
  interruption_ = interruption;
  context_.Send(launcher->peer).set_signal_ranks(signal);
  context_.Log("The ranks get the signal, and have ", DurationText(kRanksTimeToStop),
               " to exit; Ctrl-C now stops at once");
  return true;
}

bool Programs::is_failing() const { return failing_since_ != kNever; }

// Under torchrun such a script runs to its end, so it does here. But one that names Lockstep's back
// end was written to train together.
void Programs::CheckAccelerate() {
  if (!has_peers_ || !AreRanks() || !std::ranges::all_of(programs_, &Program::sees_one_process))
    return;
  const std::string finding =
      absl::StrCat("the ", programs_.size(),
                   " workers are independent copies: Accelerate sees one process in each. ",
                   kWhatFrameworksNeed);
  if (UsesOwnBackEnd()) {
    context_.End(kExitBadInput, finding);
  } else if (!std::exchange(ignore_their_group_, true)) {
    context_.Warn(finding);
  }
}

void Programs::CheckWaits() {
  std::vector<int> waiting;
  std::vector<int> gone;
  for (int worker = 0; worker < std::ssize(programs_); ++worker) {
    const Program& program = programs_[worker];
    const Member& member = context_.roster.workers()[worker];
    // Its other threads may keep it alive for ever.
    if (!program.has_exited && program.raised_at < context_.now - NodeTimeout(context_.job) &&
        program.has_begun_init)
      OnFailure(member, OutcomeOf(Failure("did not exit")));
    if (program.in_init_since < context_.now - kTimeToExit && !program.has_exited)
      waiting.push_back(RankOf(member));
    if (program.has_exited && program.is_python && !program.has_begun_init)
      gone.push_back(RankOf(member));
  }
  if (!waiting.empty() && !gone.empty() && !has_peers_)
    Fail(absl::StrCat(RankNames(waiting), waiting.size() == 1 ? " waits" : " wait",
                      " in init_process_group for ", RankNames(gone),
                      ", which exited without calling it"));
}

std::optional<proto::Outcome> Programs::Verdict() {
  if (are_watched() && !is_failing() && !context_.outcome) {
    CheckAccelerate();
    CheckWaits();
  }
  if (interruption_ && (is_failing() || std::ranges::none_of(programs_, &Program::is_running)))
    return interruption_;
  if (!is_failing() || context_.now < failing_since_ + kTimeForNews) return std::nullopt;
  if (AreAllFailuresEarlyKills() && AreStillRunning() &&
      context_.now < started_at_ + kTimeToShowKind)
    return std::nullopt;
  // One that has begun to end, and has not exited yet, may still turn out to have failed.
  const bool has_time = context_.now < failing_since_ + kTimeToExit;
  const auto since = [&](const Program& program) {
    const bool is_suspect = !program.has_exited && (has_time || !program.exception.empty());
    return program.failure || is_suspect ? program.ending_since : kNever;
  };
  const auto first = std::ranges::min_element(programs_, {}, since);
  if (common_failure_ && common_failure_->first <= since(*first)) return common_failure_->second;
  if (!first->failure && has_time) return std::nullopt;
  return Account(context_.roster.workers()[first - programs_.begin()]);
}

proto::Outcome Programs::Account(const Member& worker) const {
  const Program& program = programs_[worker.rank];
  const proto::Outcome how = program.failure.value_or(OutcomeOf(Failure("was ending")));
  std::string text = absl::StrCat(worker.Description(), " ", how.reason(),
                                  program.exception.empty() ? "" : " after ", program.exception);
  if (!AreRanks()) return OutcomeOf(how.exit_status(), text);
  std::vector<int> finished;
  for (int other = 0; other < std::ssize(programs_); ++other) {
    const Program& earlier = programs_[other];
    if (earlier.has_begun_init && !earlier.failure && earlier.exception.empty() &&
        earlier.has_exited && earlier.ending_since < program.ending_since)
      finished.push_back(RankOf(context_.roster.workers()[other]));
  }
  if (!finished.empty())
    absl::StrAppend(&text, "; ", RankNames(finished), " had finished before, with status 0");
  return OutcomeOf(how.exit_status(),
                   absl::StrCat("rank ", RankOf(worker), " failed first: ", text));
}

void Programs::OnRestart() {
  programs_.assign(programs_.size(), {});
  started_at_ = context_.now;
  imports_lockstep_ = has_peers_ = ignore_their_group_ = false;
  joined_at_ = failing_since_ = kNever;
  common_failure_.reset();
  ++restarts_;
}

bool Programs::WarnOfIndependentCopies() const {
  if (!are_watched() || programs_.size() < 2 || has_peers_ || joined_at_ != kNever)
    return ignore_their_group_;
  if (std::ranges::all_of(programs_, &Program::is_python)) {
    context_.Warn("the ", programs_.size(),
                  " workers were independent copies: none used Lockstep or torch.distributed. ",
                  kWhatFrameworksNeed,
                  "; Lightning needs strategy=\"ddp\", with a host's workers as its devices");
  } else {
    context_.Warn("the ", programs_.size(),
                  " workers were independent copies, as far as can be told: none used Lockstep, "
                  "and none was seen to use torch.distributed");
  }
  return true;
}

void Programs::AddToStatus(proto::JobStatus& status) const {
  if (!are_watched() || !AreRanks()) return;
  status.set_state(NameOf(JobState::kRunning));
  for (int worker = 0; worker < std::ssize(programs_); ++worker) {
    const Program& program = programs_[worker];
    const Member& member = context_.roster.workers()[worker];
    proto::JobStatus::Node& node = *status.mutable_nodes(1 + worker);
    node.set_torch_rank(RankOf(member));
    if (member.state != Member::State::kExpected || program.pid == 0) continue;
    node.set_pid(program.pid);
    node.set_state(context_.outcome                  ? "ended"
                   : program.in_init_since != kNever ? "in init_process_group"
                                                     : "running");
  }
}

}  // namespace lockstep
