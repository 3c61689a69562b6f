#pragma once

#include <vector>

#include "base/shape.h"
#include "kernels/cpu/correlation.h"

namespace lockstep {

// How Winograd's method cuts a convolution into tiles, and where it keeps their 36 points.
//
// Output channels go by panels. At each point a block's inputs are [tiles, depth taps, channels], a
// panel's weights [depth taps, channels, panel], and its outputs [tiles, panel].
struct WinogradTiles {
  struct Tile {
    int64_t sample = 0;
    int64_t row = 0;  // Of its first output.
    int64_t column = 0;
  };

  // Tiles at one depth of the output.
  struct Block {
    int64_t depth = 0;
    Range taps;  // In depth: those that do not meet the padding.
    std::vector<Tile> tiles;
  };

  WinogradTiles(const ConvSpec& spec, int64_t lanes);

  int64_t num_blocks() const { return output[0] * blocks_in_plane; }
  Block BlockAt(int64_t index) const;

  const ConvSpec spec;
  const Dims output;
  const int64_t side;  // Of a tile's outputs.
  const int64_t tiles_in_plane;
  const int64_t panel;
  const int64_t num_panels;
  const int64_t blocks_in_plane;
  const int64_t block_tiles;  // At most.

  // Strides, in floats.
  const int64_t input_tap;
  const int64_t input_tile;
  const int64_t input_point;
  const int64_t weight_point;
  const int64_t output_point;
};

}  // namespace lockstep
