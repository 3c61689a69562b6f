#include "worker/exchange.h"

namespace lockstep {

absl::Status TensorExchange::UseVersion(int64_t version) {
  if (version == version_) return absl::OkStatus();
  if (version < client_.state().version()) return Failure("the plan goes back to step ", version);
  if (version > client_.state().version()) {  // This worker had no part in the step before.
    RETURN_IF_ERROR(AwaitPull());
    RETURN_IF_ERROR(device_.Synchronize(uploaded_));
    client_.StartPull(version);
  }
  version_ = version;
  chunks_uploaded_ = 0;
  return absl::OkStatus();
}

absl::Status TensorExchange::AwaitChunk(int chunk) {
  const auto has_arrived = [&] { return !client_.state().weights(chunk).empty(); };
  if (has_arrived()) return absl::OkStatus();
  client_.Pump();
  meter_.SetActivity(proto::Heartbeat::WAITING, Layout::ServerOf(chunk, client_.num_servers()));
  while (!has_arrived()) {
    RETURN_IF_ERROR(control_.Check());
    RETURN_IF_ERROR(client_.Wait(control_.ended_fd(), absl::Seconds(1)));
  }
  meter_.SetActivity(proto::Heartbeat::COMPUTE);
  return absl::OkStatus();
}

absl::Status TensorExchange::AwaitPull() {
  for (int chunk = 0; !client_.state().pull_complete(); ++chunk) RETURN_IF_ERROR(AwaitChunk(chunk));
  meter_.SetTraffic(client_.tcp_bytes(), client_.dropped_messages());
  return absl::OkStatus();
}

// No kernel still reads the old weights: the downloads of their gradients, or of the metrics, are
// ahead of these uploads on the copy stream, and waited for those kernels.
absl::Status TensorExchange::NeedTensors(int64_t end) {
  const int first = chunks_uploaded_;
  for (;
       chunks_uploaded_ < layout_.num_chunks() && layout_.ChunkRange(chunks_uploaded_).begin < end;
       ++chunks_uploaded_) {
    RETURN_IF_ERROR(AwaitChunk(chunks_uploaded_));
    device_.Upload(client_.state().weights(chunks_uploaded_).floats(),
                   tensors_ + layout_.ChunkRange(chunks_uploaded_).begin);
  }
  if (chunks_uploaded_ > first) {
    uploaded_ = device_.Record(Stream::kCopy);
    device_.Await(Stream::kCompute, uploaded_);
  }
  return control_.Check();
}

void TensorExchange::StartLeaf(Leaf leaf) {
  // An earlier node may still be leaving from the bottom of the stack.
  if (!downloads_.empty()) device_.Await(Stream::kCompute, downloads_.back().done);
  leaf_ = std::move(leaf);
  chunks_unsummed_ = layout_.num_chunks();
}

// The next pull lets go of this version's chunks, and is what frees the gradient buffers.
absl::Status TensorExchange::OpenStepForPushes() {
  if (client_.state().version() > version_) return absl::OkStatus();
  RETURN_IF_ERROR(NeedTensors(layout_.total_values()));
  RETURN_IF_ERROR(device_.Synchronize(uploaded_));
  client_.StartPull(version_ + 1);
  return absl::OkStatus();
}

absl::Status TensorExchange::SumsComplete(int64_t begin) {
  for (; chunks_unsummed_ > 0 && layout_.ChunkRange(chunks_unsummed_ - 1).begin >= begin;
       --chunks_unsummed_) {
    const int chunk = chunks_unsummed_ - 1;
    const Range range = layout_.ChunkRange(chunk);
    for (size_t top = leaf_.stack.size() - 1; top + leaf_.adds >= leaf_.stack.size(); --top) {
      const DevicePtr left = leaf_.stack[top - 1] + range.begin;
      device_.kernels().Add(range.size(), left, leaf_.stack[top] + range.begin, left);
    }
    if (!leaf_.completes_node) continue;
    RETURN_IF_ERROR(OpenStepForPushes());
    device_.Await(Stream::kCopy, device_.Record(Stream::kCompute));
    device_.Download(leaf_.stack[0] + range.begin,
                     client_.GradientOf(leaf_.node).subspan(range.begin, range.size()));
    downloads_.push_back({chunk, leaf_.node, device_.Record(Stream::kCopy)});
  }
  OfferDownloaded();
  return control_.Check();
}

void TensorExchange::OfferDownloaded() {
  for (; !downloads_.empty() && device_.HasPassed(downloads_.front().done);
       downloads_.pop_front()) {
    client_.Offer(downloads_.front().chunk, downloads_.front().node);
  }
  if (client_.state().has_queued_pushes()) client_.Pump();
}

absl::Status TensorExchange::FinishStep() {
  while (!downloads_.empty()) {
    RETURN_IF_ERROR(device_.Synchronize(downloads_.front().done));
    OfferDownloaded();
  }
  meter_.SetTraffic(client_.tcp_bytes(), client_.dropped_messages());
  return device_.Synchronize({});
}

}  // namespace lockstep
