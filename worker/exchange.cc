#include "worker/exchange.h"

#include <algorithm>

namespace lockstep {

// No kernel still reads the old weights, since the host has waited for the results of them all.
absl::Status DeviceExchange::NeedTensors(int64_t end) {
  for (;
       chunks_uploaded_ < layout_.num_chunks() && layout_.ChunkRange(chunks_uploaded_).begin < end;
       ++chunks_uploaded_) {
    ASSIGN_OR_RETURN(const std::span<const float> weights, client_.AwaitChunk(chunks_uploaded_));
    for (Lane& lane : lanes_) {
      lane.device->Upload(weights,
                          lane.engine.tensors.ptr + layout_.ChunkRange(chunks_uploaded_).begin);
      lane.uploaded = lane.device->Record(Stream::kCopy);
      lane.device->Await(Stream::kCompute, lane.uploaded);
    }
  }
  return connections_.Check();
}

void DeviceExchange::StartLeaf(Leaf leaf, proto::Exchange::Push details) {
  // An earlier node may still be leaving from the buffer that this pass writes.
  leaf.sums.lane->device->Await(Stream::kCompute, leaf.sums.lane->downloaded);
  leaf_ = std::move(leaf);
  details_ = std::move(details);
  chunks_unsummed_ = layout_.num_chunks();
}

absl::Status DeviceExchange::SumsComplete(int64_t begin) {
  for (; chunks_unsummed_ > 0 && layout_.ChunkRange(chunks_unsummed_ - 1).begin >= begin;
       --chunks_unsummed_) {
    const Range range = layout_.ChunkRange(chunks_unsummed_ - 1);
    for (const auto& [left, right, landing] : leaf_.adds) {
      if (landing)
        right.lane->device->SendTo(*left.lane->device, range.size(), right.values + range.begin,
                                   landing + range.begin);
      const DevicePtr sum = left.values + range.begin;
      left.lane->device->kernels().Add(range.size(), sum,
                                       (landing ? landing : right.values) + range.begin, sum);
    }
    if (leaf_.pushes) RETURN_IF_ERROR(SendOff(chunks_unsummed_ - 1));
  }
  OfferDownloaded();
  return connections_.Check();
}

absl::Status DeviceExchange::SendOff(int chunk) {
  if (!client_.is_pushing()) {
    RETURN_IF_ERROR(NeedTensors(layout_.total_values()));
    // The client is about to let go of the weights, which uploads may still be reading.
    for (Lane& lane : lanes_) RETURN_IF_ERROR(lane.device->Synchronize(lane.uploaded));
    client_.BeginPushes();
  }
  const Range range = layout_.ChunkRange(chunk);
  Lane& lane = *leaf_.result.lane;
  lane.device->Await(Stream::kCopy, lane.device->Record(Stream::kCompute));
  lane.device->Download(leaf_.result.values + range.begin,
                        client_.Buffer(leaf_.pushes->first).subspan(range.begin, range.size()));
  lane.downloaded = lane.device->Record(Stream::kCopy);
  Download& download = downloads_.emplace_back(chunk, *leaf_.pushes, details_);
  for (Lane& each : lanes_) {
    download.waits.emplace_back(
        each.device, &each == &lane ? lane.downloaded : each.device->Record(Stream::kCompute));
  }
  return absl::OkStatus();
}

void DeviceExchange::OfferDownloaded() {
  const auto has_passed = [](const auto& wait) { return wait.first->HasPassed(wait.second); };
  for (; !downloads_.empty() && std::ranges::all_of(downloads_.front().waits, has_passed);
       downloads_.pop_front()) {
    client_.Push(downloads_.front().chunk, downloads_.front().node, downloads_.front().details);
  }
  client_.Flush();
}

absl::Status DeviceExchange::FinishStep() {
  while (!downloads_.empty()) {
    for (const auto& [device, event] : downloads_.front().waits)
      RETURN_IF_ERROR(device->Synchronize(event));
    OfferDownloaded();
  }
  for (Lane& lane : lanes_) RETURN_IF_ERROR(lane.device->Synchronize({}));
  return absl::OkStatus();
}

}  // namespace lockstep
