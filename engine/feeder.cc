#include "engine/feeder.h"

#include <algorithm>
#include <bit>
#include <numeric>

namespace lockstep {
namespace {

ByteScaling ScalingOf(const PixelScaling& pixels, int64_t samples, int64_t sample_values) {
  const int64_t channels = std::ssize(pixels.mean);
  ByteScaling scaling = {samples, channels, sample_values / channels};
  std::ranges::copy(pixels.mean, scaling.mean.begin());
  std::ranges::copy(pixels.deviation, scaling.deviation.begin());
  return scaling;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Feeder>> Feeder::Make(const Graph& graph, Device& device,
                                                     int64_t max_batch, int threads) {
  constexpr int64_t kKeyValues = 2;
  std::unique_ptr<Feeder> feeder(new Feeder(device));
  for (const GraphInput& input : graph.inputs)
    feeder->sample_values_.push_back(graph.values[input.value].size());
  feeder->sample_values_.push_back(kKeyValues);
  for (int input = 0; input < std::ssize(graph.inputs); ++input) {
    if (graph.inputs[input].index_limit > 0) feeder->ids_[input];
    if (graph.inputs[input].weighs_loss) feeder->loss_weights_ = input;
  }
  int64_t total = 0;
  for (const int64_t values : feeder->sample_values_)
    feeder->offsets_.push_back(std::exchange(total, total + RoundUp(values * max_batch, 16)));
  std::vector<Loader::Slot> places;
  for (Slot& slot : feeder->slots_) {
    ASSIGN_OR_RETURN(slot.host, device.AllocateHost(total));
    ASSIGN_OR_RETURN(slot.device, device.Allocate(total));
    ASSIGN_OR_RETURN(slot.host_bytes, device.AllocateHost(CeilDiv(total, 4)));
    ASSIGN_OR_RETURN(slot.device_bytes, device.Allocate(CeilDiv(total, 4)));
    Loader::Slot& place = places.emplace_back();
    place.bytes = reinterpret_cast<uint8_t*>(slot.host_bytes.values.data());
    for (const int64_t offset : feeder->offsets_)
      place.columns.push_back(&slot.host.values[offset]);
    place.keys = place.columns.back();
    place.columns.pop_back();
  }
  feeder->loader_ = std::make_unique<Loader>(std::move(places), threads);
  return feeder;
}

absl::Status Feeder::Start(Requests requests, absl::FunctionRef<absl::Status()> check) {
  for (int slot = 0; slot < std::ssize(slots_); ++slot) {
    while (!loader_->Await(slot, absl::Milliseconds(100))) RETURN_IF_ERROR(check());
    RETURN_IF_ERROR(device_.Synchronize(slots_[slot].arrived));
    slots_[slot].uploaded = 0;
    slots_[slot].used = device_.Record(Stream::kCompute);
  }
  requests_ = std::move(requests);
  Load(next_);
  Load(1 - next_);
  return absl::OkStatus();
}

void Feeder::Load(int slot) {
  std::optional<Loader::Request> request = requests_();
  slots_[slot].loading = request ? std::ssize(request->samples) : 0;
  if (!request) return;
  slots_[slot].columns = request->columns;
  loader_->Start(slot, *std::move(request));
}

void Feeder::Upload(int slot) {
  Slot& buffers = slots_[slot];
  buffers.uploaded = std::exchange(buffers.loading, 0);
  buffers.byte_input = loader_->ByteColumn(slot);
  device_.Await(Stream::kCopy, buffers.used);
  for (size_t i = 0; i < offsets_.size(); ++i) {
    const int64_t count = buffers.uploaded * sample_values_[i];
    if (i == buffers.byte_input) {
      device_.Upload(buffers.host_bytes.values.first(CeilDiv(count, 4)), buffers.device_bytes.ptr);
    } else {
      device_.Upload(buffers.host.values.subspan(offsets_[i], count),
                     buffers.device.ptr + offsets_[i]);
    }
  }
  buffers.arrived = device_.Record(Stream::kCopy);
}

absl::StatusOr<Executor::Batch> Feeder::Next(absl::FunctionRef<absl::Status()> check) {
  const int current = std::exchange(next_, 1 - next_);
  Slot& slot = slots_[current];
  slots_[next_].used = device_.Record(Stream::kCompute);
  while (slot.uploaded == 0) {
    if (slot.loading == 0) return Failure("more batches were taken than requested");
    const std::optional<absl::Status> loaded = loader_->Await(current, absl::Milliseconds(100));
    RETURN_IF_ERROR(loaded ? *loaded : check());
    if (loaded) Upload(current);
  }
  device_.Await(Stream::kCompute, slot.arrived);
  if (const std::optional<size_t> input = slot.byte_input) {
    device_.kernels().NormalizeBytes(
        ScalingOf(*slot.columns[*input].byte_scaling, slot.uploaded, sample_values_[*input]),
        slot.device_bytes.ptr, slot.device.ptr + offsets_[*input]);
  }
  RETURN_IF_ERROR(device_.Synchronize(slot.arrived));
  for (auto& [input, ids] : ids_) {
    ids.resize(slot.uploaded * sample_values_[input]);
    for (size_t i = 0; i < ids.size(); ++i)
      ids[i] = std::bit_cast<int32_t>(slot.host.values[offsets_[input] + i]);
  }
  if (loss_weights_) {
    const int64_t terms = sample_values_[*loss_weights_];
    const auto weights = slot.host.values.subspan(offsets_[*loss_weights_], slot.uploaded * terms);
    counted_ = std::accumulate(weights.begin(), weights.end(), 0.0) / static_cast<double>(terms);
  }
  Load(current);
  if (slots_[next_].loading > 0 && loader_->Await(next_, absl::ZeroDuration()) == absl::OkStatus())
    Upload(next_);

  Executor::Batch batch = {.size = std::exchange(slot.uploaded, 0),
                           .keys = slot.device.ptr + offsets_.back()};
  for (size_t i = 0; i + 1 < offsets_.size(); ++i)
    batch.inputs.push_back(slot.device.ptr + offsets_[i]);
  return batch;
}

}  // namespace lockstep
