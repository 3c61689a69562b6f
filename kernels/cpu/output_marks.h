#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "base/shape.h"
#include "kernels/cpu/panel.h"
#include "kernels/specs.h"

namespace lockstep {

// A set of a convolution's outputs: for each panel of channels and each position, a word with a bit
// for each channel. Threads may add to different words at once.
class OutputMarks {
 public:
  explicit OutputMarks(const ConvSpec& spec)
      : channels_(spec.out_channels),
        positions_(spec.output_values() / channels_),
        words_(num_panels() * positions_) {}

  // The lowest bit is for `channel`, and all are within its panel.
  void Add(int64_t position, int64_t channel, uint64_t bits) {
    words_[channel / width_ * positions_ + position] |= bits << (channel % width_);
  }

  int64_t num_panels() const { return CeilDiv(channels_, width_); }
  Range ChannelsOf(int64_t panel) const {
    return {panel * width_, std::min((panel + 1) * width_, channels_)};
  }
  std::span<const uint32_t> WordsOf(int64_t panel) const {
    return std::span(words_).subspan(panel * positions_, positions_);
  }

 private:
  int64_t width_ = kPanelVectors * VectorLanes();
  int64_t channels_;
  int64_t positions_;
  std::vector<uint32_t> words_;
};

}  // namespace lockstep
