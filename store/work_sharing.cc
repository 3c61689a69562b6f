#include "store/work_sharing.h"

#include <algorithm>

#include "base/host.h"

namespace lockstep {
namespace {

constexpr int64_t kStretchValues = 1 << 14;
// Waking a helper takes about as long as a stretch.
constexpr int64_t kLeastSharedValues = 4 * kStretchValues;

thread_local WorkSharing* of_this_thread = nullptr;

}  // namespace

WorkSharing::WorkSharing(int helpers) {
  for (int i = 0; i < helpers; ++i) helpers_.emplace_back(&WorkSharing::Help, this);
  if (helpers > 0) of_this_thread = this;
}

WorkSharing::~WorkSharing() {
  of_this_thread = nullptr;
  const std::scoped_lock lock(mutex_);
  is_ending_ = true;
  has_work_.notify_all();
}

bool WorkSharing::Share(Range range, absl::FunctionRef<bool(Range)> work) {
  return range.size() < kLeastSharedValues || of_this_thread == nullptr
             ? work(range)
             : of_this_thread->Lead(range, work);
}

bool WorkSharing::Lead(Range range, absl::FunctionRef<bool(Range)> work) {
  std::unique_lock lock(mutex_);
  work_ = &work;
  untaken_ = range;
  all_true_ = true;
  has_work_.notify_all();
  TakeStretches(lock);
  // Helpers only compute, so this lasts as long as one stretch.
  has_finished_.wait(lock, [&] { return under_way_ == 0; });
  work_ = nullptr;
  return all_true_;
}

void WorkSharing::Help() {
  FlushDenormalsOnThisThread();
  std::unique_lock lock(mutex_);
  while (!is_ending_) {
    has_work_.wait(lock, [&] { return is_ending_ || !untaken_.empty(); });
    TakeStretches(lock);
    has_finished_.notify_one();
  }
}

void WorkSharing::TakeStretches(std::unique_lock<std::mutex>& lock) {
  while (!untaken_.empty()) {
    const Range stretch = {untaken_.begin, std::min(untaken_.begin + kStretchValues, untaken_.end)};
    const absl::FunctionRef<bool(Range)> work = *work_;
    untaken_.begin = stretch.end;
    ++under_way_;
    lock.unlock();
    const bool result = work(stretch);
    lock.lock();
    --under_way_;
    all_true_ = all_true_ && result;
  }
}

}  // namespace lockstep
