#include "data/loader.h"

#include <algorithm>
#include <cstring>

namespace lockstep {
namespace {

absl::Status ReadSample(const Loader::Request& request, int64_t position, const Loader::Slot& slot,
                        std::vector<double>& exact) {
  const int64_t sample = request.samples[position];
  const Random random = request.random.For(sample);
  const uint64_t key = random.key();
  std::memcpy(slot.keys + 2 * position, &key, sizeof key);
  for (size_t i = 0; i < request.columns.size(); ++i) {
    const auto [field, count, index_limit, as_bytes] = request.columns[i];
    if (as_bytes) {
      request.dataset->ReadBytes(
          sample, field,
          std::span(reinterpret_cast<uint8_t*>(slot.columns[i]) + position * count, count));
      continue;
    }
    const std::span<float> values(slot.columns[i] + position * count, count);
    if (index_limit == 0) {
      RETURN_IF_ERROR(request.dataset->Read(sample, field, random, values));
      continue;
    }
    exact.resize(count);
    RETURN_IF_ERROR(request.dataset->ReadExact(sample, field, exact));
    for (int64_t j = 0; j < count; ++j) {
      // Checked at start-up. But a mapped file can change, and kernels trust their indices.
      if (!(exact[j] >= 0 && exact[j] < static_cast<double>(index_limit)))
        return BadInput(request.dataset->Locate(sample), " has changed since the job started");
      const auto index = static_cast<int32_t>(exact[j]);
      std::memcpy(&values[j], &index, sizeof index);
    }
  }
  return absl::OkStatus();
}

}  // namespace

Loader::Loader(std::vector<Slot> slots, int threads)
    : slots_(std::move(slots)), num_threads_(threads), tasks_(slots_.size()) {
  for (int i = 0; i < threads; ++i) threads_.emplace_back(&Loader::Work, this);
}

Loader::~Loader() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  has_work_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void Loader::Start(int slot, Request request) {
  {
    const std::scoped_lock lock(mutex_);
    tasks_[slot] = {.request = std::move(request), .order = started_++};
  }
  has_work_.notify_all();
}

std::optional<absl::Status> Loader::Await(int slot, absl::Duration timeout) {
  std::unique_lock lock(mutex_);
  const Task& task = tasks_[slot];
  const auto is_done = [&] { return task.finished == std::ssize(task.request.samples); };
  if (timeout > absl::ZeroDuration())
    has_finished_.wait_for(lock, absl::ToChronoNanoseconds(timeout), is_done);
  return is_done() ? std::optional(task.status) : std::nullopt;
}

Loader::Task* Loader::OldestUnclaimed() {
  Task* oldest = nullptr;
  for (Task& task : tasks_) {
    if (task.claimed < std::ssize(task.request.samples) &&
        (oldest == nullptr || task.order < oldest->order))
      oldest = &task;
  }
  return oldest;
}

void Loader::Work() {
  constexpr int64_t kMostAtOnce = 64;
  std::vector<double> exact;
  std::unique_lock lock(mutex_);
  while (true) {
    has_work_.wait(lock, [&] { return stopping_ || OldestUnclaimed() != nullptr; });
    if (stopping_) return;
    Task& task = *OldestUnclaimed();
    const int64_t size = std::ssize(task.request.samples);
    const Range part = {
        task.claimed,
        std::min(size, task.claimed + std::min(kMostAtOnce, CeilDiv(size, num_threads_)))};
    task.claimed = part.end;
    lock.unlock();
    absl::Status status;
    for (int64_t position = part.begin; position < part.end && status.ok(); ++position) {
      status = ReadSample(task.request, position, slots_[&task - tasks_.data()], exact);
    }
    lock.lock();
    if (!status.ok() && (task.status.ok() || part.begin < task.first_failure)) {
      task.status = status;
      task.first_failure = part.begin;
    }
    task.finished += part.size();
    if (task.finished == size) has_finished_.notify_one();
  }
}

}  // namespace lockstep
