#include "server/script_service.h"

#include <ranges>

#include "job/job.h"
#include "protocol/script.h"
#include "server/findings.h"

namespace lockstep {
namespace {

using proto::Exchange;

// As SumAndUpdate sums floats. `count` counts floats too.
void SumDoubles(const Terms& terms, int64_t count, float* to) {
  std::vector<std::vector<double>> stack;
  for (size_t term = 0; term < terms.values.size(); ++term) {
    std::memcpy(stack.emplace_back(count / 2).data(), terms.values[term], count * sizeof(float));
    for (int add = 0; add < terms.adds[term]; ++add, stack.pop_back()) {
      std::vector<double>& left = stack[stack.size() - 2];
      std::ranges::transform(left, stack.back(), left.begin(), std::plus());
    }
  }
  std::memcpy(to, stack[0].data(), count * sizeof(float));
}

}  // namespace

absl::StatusOr<std::unique_ptr<Service>> ScriptService::Make(proto::Setup setup) {
  *setup.mutable_job() = Synchronous(setup.job());
  ASSIGN_OR_RETURN(const Layout layout, Layout::Make(setup.tensors()));
  ASSIGN_OR_RETURN(Segment memory, Segment::MakeUpTo(kSumArenaBytes, SharesMemory(setup.job())));
  if (layout.total_values() != Layout::kAlignValues)
    return Failure("a script's servers hold only tables");
  auto service = std::make_unique<ScriptService>(setup, std::move(memory));
  RETURN_IF_ERROR(service->model_.Fill(setup, layout, service->store_));
  return service;
}

void ScriptService::OnControl(const proto::Control& message, const Bytes& payload,
                              absl::Time /*now*/) {
  if (message.has_load() && model_.IsOutdated(message.load())) return;
  if (message.has_load() && model_.Load(message.load(), payload.floats())) {
    effects.Tell().set_loaded(message.load().number());
  } else if (message.has_cut() && Range{0, Entry::kArrays}.Contains(message.cut().moments())) {
    cut_ = message.cut();
  } else if (message.has_fetch() && model_.Owns(message.fetch())) {
    ModelShare::Copy copy = model_.CopyOf(message.fetch(), cut_.moments());
    copy.block.set_generation(cut_.generation());
    copy.block.add_skipped_updates(cut_.step() - model_.EntryOf(message.fetch()).parts[0].updates);
    *effects.Tell(std::move(copy.values)).mutable_fetched() = std::move(copy.block);
  } else {
    ++dropped_messages_;
  }
}

ScriptService::Call& ScriptService::CallOf(int64_t number) {
  if (calls_.size() > 1 && !calls_.contains(number)) calls_.erase(calls_.begin());
  return calls_[number];
}

void ScriptService::OnExchange(const Sender& from, const Exchange& message, const Bytes& payload,
                               absl::Time now) {
  if (has_failed_ || (message.generation() < generation_ && !message.has_row_pull())) return;
  if (message.generation() > generation_ && !message.has_row_pull()) {
    generation_ = message.generation();
    calls_.clear();
    model_.DropRows();
  }
  if (const int64_t version = message.pull().version(); version > 0) {
    Call& call = CallOf(version - 1);
    call.pulls[from.rank] = message.pull().shared();
    for (const int id : std::views::keys(call.sums))
      SendSum(version - 1, id, from.rank, message.pull().shared());
    return;
  }
  const bool understood = (message.has_row_pull() && AnswerRows(from.rank, message)) ||
                          (message.has_row_gradients() &&
                           model_.HoldRows(from.rank, message.row_gradients(), payload)) ||
                          (message.has_push() && OnPush(from, message.push(), payload)) ||
                          (message.has_call() && OnCall(from.rank, message.call(), payload, now));
  if (!understood) ++dropped_messages_;
}

bool ScriptService::AnswerRows(int worker, const Exchange& pull) {
  const Exchange::Rows& rows = pull.row_pull();
  if (!model_.CountValues(rows)) return false;
  ServerEffects::ToWorker& send = effects.to_workers.emplace_back(worker);
  send.message.set_generation(pull.generation());
  send.message.mutable_row_values();
  send.payload = model_.tables().at(rows.table())->Read(rows.ids(), 0, /*previous=*/false);
  return true;
}

bool ScriptService::OnPush(const Sender& from, const Exchange::Push& push, const Bytes& payload) {
  const TreeNode node = {push.first_slice(), push.level()};
  if (push.step() < 0 || push.chunk() < kRowsChunk || push.slices() > kMaxSlices ||
      !node.IsValid(push.slices()) || push.values() > Layout::kMaxChunkValues ||
      push.wide_values() < 0 || push.wide_values() > push.values() ||
      (push.values() | push.wide_values()) % Layout::kAlignValues != 0)
    return false;
  Round::Contribution contribution = {.node = node, .worker = from.rank};
  if (push.chunk() == kRowsChunk) contribution.rows = model_.TakeRows(from.rank);
  if (push.values() > 0) contribution.values = from.ValuesOf(push, payload, push.values());
  if (std::ssize(contribution.values.floats()) != push.values()) return false;
  // A late push of a round that the script has left must not overwrite newer sums.
  if (!calls_.empty() && push.step() < calls_.rbegin()->first - 1) return true;
  if (quorum_->num_leaves() != push.slices()) {
    Quorum all;
    while (all.num_leaves() < push.slices()) all.AddLeaf(true);
    quorum_ = std::make_shared<const Quorum>(std::move(all));
  }
  Call& call = CallOf(push.step());
  Chunk& chunk = call.chunks.try_emplace(push.chunk(), Round(quorum_)).first->second;
  if (push.values() > 0) {
    // The scripts have parted ways. The round never ends, and the scheduler names the difference.
    if (chunk.values > 0 && chunk.values != push.values()) return true;
    chunk.values = push.values();
    chunk.wide_values = push.wide_values();
  }
  chunk.round.Add(std::move(contribution));
  if (!chunk.round.is_complete()) return true;
  if (push.chunk() == kRowsChunk) {
    if (const absl::Status status = EndIfComplete(push.step()); !status.ok())
      Fail(status.message());
    return true;
  }
  call.sums[push.chunk()] = Sum(push.step(), push.chunk(), chunk);
  call.chunks.erase(push.chunk());
  for (const auto& [worker, has_mapped] : call.pulls)
    SendSum(push.step(), push.chunk(), worker, has_mapped);
  return true;
}

Bytes ScriptService::Sum(int64_t call, int id, const Chunk& chunk) {
  // The first slot is the store's own.
  const int64_t slot = 1 + int64_t{id} / store_.num_servers() * 2 + call % 2;
  if ((slot + 1) * Layout::kMaxChunkValues > std::ssize(memory().floats()))
    Fail("this server has no room for the sums; use more servers");
  if (chunk.values == 0 || has_failed_) return {};
  float* sum = &memory().floats()[slot * Layout::kMaxChunkValues];
  const Terms terms = chunk.round.terms();
  if (chunk.wide_values > 0) SumDoubles(terms, chunk.wide_values, sum);
  SumAndUpdate(terms, {}, {.after = sum}, {chunk.wide_values, chunk.values});
  return memory().bytes().Part(slot * Layout::kMaxChunkValues * sizeof(float),
                               chunk.values * sizeof(float));
}

void ScriptService::SendSum(int64_t call, int id, int worker, bool has_mapped) {
  if (has_failed_) return;
  ServerEffects::ToWorker& send = effects.to_workers.emplace_back(worker);
  send.message.set_generation(generation_);
  Exchange::Weights& sum = *send.message.mutable_weights();
  sum.set_version(call + 1);
  sum.set_chunk(id);
  const Bytes& values = calls_[call].sums[id];
  sum.set_is_empty(values.empty());
  if (!values.empty()) send.payload = store_.Deliver(values, has_mapped, sum);
}

bool ScriptService::OnCall(int worker, const Exchange::Call& message, const Bytes& payload,
                           absl::Time now) {
  Call& call = CallOf(message.number());
  if (message.has_check_in()) {
    call.check_ins[worker] = message.check_in();
  } else if (message.has_note_of_slice() &&
             Range{0, kMaxSlices}.Contains(message.note_of_slice())) {
    call.notes[message.note_of_slice()] += payload.view();
    call.note_bytes += payload.size();
    call.whole_notes += message.more() ? 0 : 1;
    call.done[worker] = now;
  } else {
    return false;
  }
  if (const absl::Status status = EndIfComplete(message.number()); !status.ok())
    Fail(status.message());
  return true;
}

absl::Status ScriptService::EndIfComplete(int64_t number) {
  Call& call = calls_[number];
  if (call.note_bytes > kMostNoteBytes)
    return Failure(
        "the slices of one loop may collect up to 1 GiB in all; collect less for each sample");
  if (call.is_over || call.check_ins.empty()) return absl::OkStatus();
  const proto::CheckIn& first = call.check_ins.begin()->second;
  const auto agrees = [&](const proto::CheckIn& other) { return other.digest() == first.digest(); };
  const auto rows = call.chunks.find(kRowsChunk);
  if (std::ssize(call.check_ins) != first.members() ||
      (store_.place() == 0 && call.whole_notes != first.slices()) ||
      (first.has_rows() && (rows == call.chunks.end() || !rows->second.round.is_complete())) ||
      !std::ranges::all_of(std::views::values(call.check_ins), agrees))
    return absl::OkStatus();
  call.is_over = true;
  if (first.has_rows()) {
    gradients_.DropBefore(first.oldest_rows());
    RETURN_IF_ERROR(gradients_.Keep(number, rows->second.round));
  }
  proto::RoundResult own;
  RETURN_IF_ERROR(gradients_.Use(number, first.work(), own));
  if (!call.done.empty()) {
    const auto [worker, lag] = LastWorker(call.done);
    own.set_last_worker(worker);
    own.set_lag_seconds(lag);
  }
  std::string joined = own.SerializeAsString();
  for (const auto& [slice, note] : std::exchange(call.notes, {})) joined += note;
  const Bytes result = Bytes::Own(std::move(joined));
  for (const int worker : std::views::keys(call.check_ins)) {
    for (size_t sent = 0; sent == 0 || sent < result.size(); sent += kPieceBytes) {
      Exchange& message =
          effects.to_workers.emplace_back(worker, Exchange(), result.Part(sent, kPieceBytes))
              .message;
      message.set_generation(generation_);
      message.mutable_call()->set_number(number);
      message.mutable_call()->set_result(true);
      message.mutable_call()->set_more(sent + kPieceBytes < result.size());
    }
  }
  return absl::OkStatus();
}

proto::Heartbeat ScriptService::Progress() {
  proto::Heartbeat progress;
  progress.set_activity(proto::Heartbeat::WAITING);
  progress.set_dropped_messages(dropped_messages_);
  return progress;
}

}  // namespace lockstep
