#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "base/shape.h"

namespace lockstep {

// Threads that help the one that made it with long passes over arrays, for as long as it lives.
// That thread takes stretches too, and never waits for a helper that has found no free core.
class WorkSharing {
 public:
  explicit WorkSharing(int helpers);
  WorkSharing(const WorkSharing&) = delete;
  WorkSharing& operator=(const WorkSharing&) = delete;
  ~WorkSharing();

  // Calls `work` on stretches that cover `range`, with this thread's helpers if it has any. They
  // begin at multiples of 16 from the range's start. Returns whether all calls returned true.
  static bool Share(Range range, absl::FunctionRef<bool(Range)> work);

 private:
  bool Lead(Range range, absl::FunctionRef<bool(Range)> work);
  void Help();
  void TakeStretches(std::unique_lock<std::mutex>& lock);

  std::mutex mutex_;  // Guards all but the threads.
  std::condition_variable has_work_;
  std::condition_variable has_finished_;
  const absl::FunctionRef<bool(Range)>* work_ = nullptr;
  Range untaken_;
  int under_way_ = 0;
  bool all_true_ = true;
  bool is_ending_ = false;
  std::vector<std::jthread> helpers_;
};

}  // namespace lockstep
