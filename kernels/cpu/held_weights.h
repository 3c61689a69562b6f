#pragma once

#include <string>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "kernels/cpu/scratch.h"

namespace lockstep {

// Keeps weights in a kernel's own order for as long as Kernels::HoldWeights is on, so that the
// pieces of a batch and the steps of a sequence need not each reorder them.
//
// Weights that are read only once in that time are not kept. Reordered into scratch memory they
// stay in the cache, and cost no further copy of the model.
class HeldWeights {
 public:
  void Hold(bool is_on) { hold_ = is_on ? ++holds_ : 0; }

  // Nothing is kept or found while the result lives. It is for calls on passing copies of weights.
  [[nodiscard]] auto Pause() {
    return absl::Cleanup([this, hold = std::exchange(hold_, 0)] { hold_ = hold; });
  }

  // The `weights` as `reorder` writes them, or null if the caller is to reorder them by itself.
  // `order` must determine `bytes` and what `reorder` does.
  void* Find(const void* weights, const std::string& order, size_t bytes,
             absl::FunctionRef<void(void*)> reorder) {
    if (hold_ == 0) return nullptr;
    Entry& entry = entries_[std::pair(weights, order)];
    const bool is_repeat = std::exchange(entry.last_hold, hold_) == hold_;
    if (entry.values == nullptr && (!is_repeat || bytes > free_bytes_)) return nullptr;
    if (entry.values != nullptr && is_repeat) return entry.values;
    if (entry.values == nullptr) {
      free_bytes_ -= bytes;
      entry.values = entry.memory.Get(bytes);
    }
    reorder(entry.values);
    return entry.values;
  }

 private:
  struct Entry {
    int64_t last_hold = 0;
    Scratch memory;
    void* values = nullptr;  // In `memory`.
  };

  absl::flat_hash_map<std::pair<const void*, std::string>, Entry> entries_;
  size_t free_bytes_ = 128 << 20;
  int64_t holds_ = 0;
  int64_t hold_ = 0;  // The number of the present one, or 0.
};

}  // namespace lockstep
