#pragma once

#include <array>
#include <cstdint>
#include <vector>

namespace lockstep {

// Aligned memory that grows to the largest request. Each request ends the use of the one before.
class Scratch {
 public:
  void* Get(size_t bytes) {
    const size_t pages = bytes / sizeof(Page) + 1;
    if (pages > pages_.size()) {
      pages_ = std::vector<Page>();
      pages_.resize(pages);
    }
    return pages_.data();
  }
  float* Floats(int64_t count) { return static_cast<float*>(Get(count * sizeof(float))); }

 private:
  struct alignas(4096) Page {
    std::array<char, 4096> bytes;
  };
  std::vector<Page> pages_;
};

}  // namespace lockstep
