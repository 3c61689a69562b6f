#include "client/round_client.h"

#include <xmmintrin.h>

#include <algorithm>
#include <numeric>

namespace lockstep {
namespace {

using proto::Exchange;

template <typename T>
bool Divide(std::span<const float> sums, T weight, T* to, bool adds) {
  const T* from = reinterpret_cast<const T*>(sums.data());
  int faults = 0;
  for (size_t i = 0; i < sums.size_bytes() / sizeof(T); ++i) {
    const T mean = from[i] / weight;
    to[i] = adds ? to[i] + mean : mean;
    faults |= static_cast<int>(!(std::abs(mean) <= std::numeric_limits<T>::max()));
  }
  return faults == 0;
}

// The same for a large array that is only written. Going past the cache saves reading `to`.
bool DivideAndStream(std::span<const float> sums, float weight, float* to) {
  constexpr size_t kLanes = 4;
  __m128 faults = _mm_setzero_ps();
  size_t i = 0;
  for (; i + kLanes <= sums.size(); i += kLanes) {
    const __m128 mean = _mm_loadu_ps(&sums[i]) / weight;
    _mm_stream_ps(to + i, mean);
    faults = _mm_or_ps(faults, _mm_cmpunord_ps(mean * 0.0F, mean));
  }
  _mm_sfence();
  return Divide(sums.subspan(i), weight, to + i, /*adds=*/false) && _mm_movemask_ps(faults) == 0;
}

}  // namespace

RoundClient::RoundClient(Connections& connections, const Layout& tables, const proto::Job& job,
                         Segment buffers)
    : connections_(connections),
      layout_(tables),
      tensors_(connections, layout_, tables, Synchronous(job), std::move(buffers)) {
  tensors_.take_call = [this](const Exchange::Call& call, int server, const Bytes& payload) {
    if (call.number() != call_) return call.has_result();
    if (!call.has_result() || server >= std::ssize(answers_) ||
        answers_[server].size() > kMostNoteBytes)
      return false;
    answers_[server] += payload.view();
    answers_owed_ -= call.more() ? 0 : 1;
    return true;
  };
}

absl::Status RoundClient::SetLayout(const TensorSpecs& tensors) {
  ASSIGN_OR_RETURN(layout_, Layout::Make(tensors, layout_.slices()));
  tensors_.DropResiduals();
  return absl::OkStatus();
}

absl::Status RoundClient::Begin(const proto::Stand& stand, proto::CheckIn check_in,
                                const proto::Team& team) {
  Drop();
  call_ = stand.call();
  has_sums_ = stand.kind() == proto::Stand::SUM;
  if (has_sums_ && !tensors_.HasRoomFor(stand.slices()))
    return Failure("this worker has no room for the gradients of ", stand.slices(), " slices");
  if (has_sums_) tensors_.OpenStep(call_);
  if (stand.slices() > 0)
    tasks_ = TaskQueue(RoundPlan(team, stand.slices(), stand.has_streams()),
                       connections_.welcome().rank());
  check_in.set_digest(stand.digest());
  check_in.set_members(team.members_size());
  check_in.set_slices(stand.slices());
  Exchange message = tensors_.NewMessage();
  message.mutable_call()->set_number(call_);
  *message.mutable_call()->mutable_check_in() = check_in_ = std::move(check_in);
  answers_owed_ = check_in_.has_rows() || check_in_.has_work() ? connections_.num_servers() : 1;
  answers_.assign(answers_owed_, "");
  for (int server = 0; server < answers_owed_; ++server) connections_.Send(server, message);
  return absl::OkStatus();
}

void RoundClient::Drop() {
  call_ = -1;
  tasks_ = {};
  is_in_slice_ = false;
  tensors_.DropStep();
}

std::optional<int> RoundClient::NextSlice() {
  if (tasks_.step().empty()) return std::nullopt;
  if (!std::exchange(is_in_slice_, true) && has_sums_)
    sums_.Start(tasks_.step().front(), check_in_.slices());
  return tasks_.step().front().number;
}

void RoundClient::EndSlice(proto::RoundResult::Note note) {
  note.set_slice(tasks_.step().front().number);
  tasks_.Pop();
  is_in_slice_ = false;
  if (has_sums_) {
    for (const int tensor : sums_.Written()) note.add_written(tensor);
    sums_.EndTask();
  }
  if (check_in_.has_rows()) {
    Exchange::Push push;
    push.set_slices(check_in_.slices());
    tensors_.Push(kRowsChunk, {note.slice(), 0}, std::move(push));
  }
  Exchange message = tensors_.NewMessage();
  message.mutable_call()->set_number(call_);
  message.mutable_call()->set_note_of_slice(note.slice());
  proto::RoundResult own;
  *own.add_notes() = std::move(note);
  const Bytes bytes = Bytes::Own(own.SerializeAsString());
  for (size_t sent = 0; sent < bytes.size(); sent += kPieceBytes) {
    message.mutable_call()->set_more(sent + kPieceBytes < bytes.size());
    connections_.Send(0, message, bytes.Part(sent, kPieceBytes));
  }
}

absl::StatusOr<bool> RoundClient::TryToEnd() {
  tensors_.Pump();
  if (answers_owed_ > 0 || (has_sums_ && tensors_.is_pulling())) return false;
  result_.sums = has_sums_ ? tensors_.Chunks() : std::vector<Bytes>();
  result_.rest.Clear();
  for (const std::string& answer : std::exchange(answers_, {})) {
    if (!result_.rest.MergeFromString(answer)) return Failure("a server's result makes no sense");
  }
  call_ = -1;
  return true;
}

std::vector<Bytes> RoundClient::Pack(proto::Parcel& parcel) const {
  std::vector<Bytes> tensors = result_.sums;
  tensors.push_back(Bytes::Own(result_.rest.SerializeAsString()));
  for (const Bytes& bytes : tensors) {
    proto::Parcel::Tensor& tensor = *parcel.add_tensors();
    tensor.set_dtype("U8");
    tensor.add_shape(std::ssize(bytes));
  }
  return tensors;
}

absl::Status RoundClient::Unpack(std::vector<Bytes> tensors, bool has_sums) {
  bool fits = std::ssize(tensors) == 1 + (has_sums ? layout_.num_chunks() : 0) &&
              result_.rest.ParseFromString(tensors.back().view());
  for (int chunk = 0; fits && chunk + 1 < std::ssize(tensors); ++chunk)
    fits = tensors[chunk].size() == layout_.ChunkBytes(chunk);
  if (!fits) return Failure("another worker's result does not fit this round");
  tensors.pop_back();
  result_.sums = std::move(tensors);
  return absl::OkStatus();
}

bool RoundClient::ReadMean(int tensor, double weight, void* to, bool adds) const {
  const Range range = layout_.TensorRange(tensor);
  const bool is_wide = layout_.tensors()[tensor].kind() < proto::TensorSpec::WEIGHT;
  const bool streams = !adds && range.size() >= Layout::kMaxChunkValues &&
                       reinterpret_cast<uintptr_t>(to) % sizeof(__m128) == 0;
  bool is_finite = true;
  for (int64_t first = range.begin; first < range.end;) {
    const auto chunk = static_cast<int>(first / layout_.chunk_values());
    const Range whole = layout_.ChunkRange(chunk);
    const std::span<const float> sums = result_.sums[chunk].floats().subspan(
        first - whole.begin, std::min(range.end, whole.end) - first);
    float* into = static_cast<float*>(to) + (first - range.begin);
    is_finite &= is_wide   ? Divide(sums, weight, reinterpret_cast<double*>(into), adds)
                 : streams ? DivideAndStream(sums, static_cast<float>(weight), into)
                           : Divide(sums, static_cast<float>(weight), into, adds);
    first += std::ssize(sums);
  }
  return is_finite;
}

}  // namespace lockstep
