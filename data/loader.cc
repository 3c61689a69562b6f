#include "data/loader.h"

#include <algorithm>
#include <bit>
#include <cstring>

namespace lockstep {
namespace {

// False for an index that is out of range.
bool Convert(const Loader::Column& column, std::span<const double> exact, std::span<float> values) {
  for (size_t i = 0; i < exact.size(); ++i) {
    if (column.weigh) {
      values[i] = column.weigh(exact[i]);
    } else if (const size_t width = column.mean.size(); width > 0) {
      values[i] =
          static_cast<float>((exact[i] - column.mean[i % width]) / column.deviation[i % width]);
    } else {
      const bool fits = exact[i] >= 0 && exact[i] < static_cast<double>(column.index_limit);
      if (!fits && !IsIgnored(exact[i], column.ignored)) return false;
      values[i] = std::bit_cast<float>(fits ? static_cast<int32_t>(exact[i]) : 0);
    }
  }
  return true;
}

absl::Status ReadSample(const Loader::Request& request, int64_t position, const Loader::Slot& slot,
                        Dataset::Form& form, std::vector<double>& exact) {
  const int64_t sample = request.samples[position];
  const Random random = request.random.For(sample);
  const uint64_t key = random.key();
  std::memcpy(slot.keys + 2 * position, &key, sizeof key);
  for (size_t i = 0; i < request.columns.size(); ++i) {
    const Loader::Column& column = request.columns[i];
    const int field = column.field;
    const int64_t count = column.values;
    const std::span<float> values(slot.columns[i] + position * count, count);
    if (column.byte_scaling) {
      const std::span<uint8_t> bytes(slot.bytes + position * count, count);
      ASSIGN_OR_RETURN(form, request.dataset->ReadCompact(sample, field, random, bytes, values));
      continue;
    }
    if (column.index_limit == 0 && !column.weigh && column.mean.empty()) {
      RETURN_IF_ERROR(request.dataset->Read(sample, field, random, values));
      continue;
    }
    exact.resize(count);
    RETURN_IF_ERROR(request.dataset->ReadExact(sample, field, exact));
    // Checked at start-up. But a mapped file can change, and kernels trust their indices.
    if (!Convert(column, exact, values))
      return BadInput(request.dataset->Locate(sample), " has changed since the job started");
  }
  return absl::OkStatus();
}

absl::Status CheckFiles(const Dataset& dataset) {
  for (const auto& file : dataset.files) RETURN_IF_ERROR(file->CheckContent());
  return absl::OkStatus();
}

// Gives all samples of a batch one form. Returns the column that is left as bytes, if any.
std::optional<size_t> Unify(const Loader::Request& request, std::span<const Dataset::Form> forms,
                            const Loader::Slot& slot) {
  for (size_t i = 0; i < request.columns.size(); ++i) {
    const int64_t count = request.columns[i].values;
    const std::optional<PixelScaling>& byte_scaling = request.columns[i].byte_scaling;
    if (!byte_scaling) continue;
    if (std::ranges::count(forms, Dataset::Form::kFloats) == 0) return i;
    for (int64_t position = 0; position < std::ssize(forms); ++position) {
      if (forms[position] == Dataset::Form::kFloats) continue;
      const std::span<float> values(slot.columns[i] + position * count, count);
      std::copy_n(slot.bytes + position * count, count, values.begin());
      byte_scaling->Apply(values);
    }
  }
  return std::nullopt;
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
    tasks_[slot].forms.resize(tasks_[slot].request.samples.size());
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

std::optional<size_t> Loader::ByteColumn(int slot) {
  const std::scoped_lock lock(mutex_);
  return tasks_[slot].byte_column;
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
    const Slot& slot = slots_[&task - tasks_.data()];
    const int64_t size = std::ssize(task.request.samples);
    const Range part = {
        task.claimed,
        std::min(size, task.claimed + std::min(kMostAtOnce, CeilDiv(size, num_threads_)))};
    task.claimed = part.end;
    lock.unlock();
    // Reading a mapped file that has been cut short would be a crash.
    absl::Status status = CheckFiles(*task.request.dataset);
    for (int64_t position = part.begin; position < part.end && status.ok(); ++position) {
      status = ReadSample(task.request, position, slot, task.forms[position], exact);
    }
    status.Update(CheckFiles(*task.request.dataset));
    lock.lock();
    if (!status.ok() && (task.status.ok() || part.begin < task.first_failure)) {
      task.status = status;
      task.first_failure = part.begin;
    }
    if (task.finished + part.size() == size && task.status.ok()) {
      lock.unlock();  // The other parts are finished, and the task is not done without this one.
      const std::optional<size_t> byte_column = Unify(task.request, task.forms, slot);
      lock.lock();
      task.byte_column = byte_column;
    }
    task.finished += part.size();
    if (task.finished == size) has_finished_.notify_one();
  }
}

}  // namespace lockstep
