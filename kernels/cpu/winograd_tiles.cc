#include "kernels/cpu/winograd_tiles.h"

#include <algorithm>

#include "kernels/cpu/panel.h"

namespace lockstep {
namespace {

// An odd number of cache lines, so that rows with this stride do not push each other out.
int64_t Staggered(int64_t values) {
  constexpr int64_t kLineValues = 16;
  return values < kLineValues ? values : (CeilDiv(values, kLineValues) | 1) * kLineValues;
}

// Either all weights are kept at their points and the tiles pass by in blocks, or the other way
// round, with one block. Whichever takes less memory is kept.
int64_t BlocksInPlane(const ConvSpec& spec, int64_t tiles) {
  constexpr int64_t kBlockTiles = 60;
  return tiles <= spec.out_channels && spec.window.output()[0] == 1 ? 1
                                                                    : CeilDiv(tiles, kBlockTiles);
}

}  // namespace

WinogradTiles::WinogradTiles(const ConvSpec& spec, int64_t lanes)
    : spec(spec),
      output(spec.window.output()),
      side(7 - spec.window.kernel[2]),
      tiles_in_plane(spec.batch * CeilDiv(output[1], side) * CeilDiv(output[2], side)),
      panel(kPanelVectors * lanes),
      num_panels(CeilDiv(spec.out_channels, panel)),
      blocks_in_plane(BlocksInPlane(spec, tiles_in_plane)),
      block_tiles(CeilDiv(tiles_in_plane, blocks_in_plane)),
      input_tap(RoundUp(spec.in_channels, lanes)),
      input_tile(Staggered(spec.window.kernel[0] * input_tap)),
      input_point(Staggered(block_tiles * input_tile)),
      weight_point(Staggered(spec.window.kernel[0] * spec.in_channels * panel)),
      output_point(Staggered(block_tiles * panel)) {}

WinogradTiles::Block WinogradTiles::BlockAt(int64_t index) const {
  const Window& window = spec.window;
  Block block = {.depth = index / blocks_in_plane};
  const int64_t first = window.padding[0] - block.depth;
  block.taps = {std::clamp<int64_t>(first, 0, window.kernel[0]),
                std::clamp<int64_t>(first + window.input[0], 0, window.kernel[0])};
  const int64_t across = CeilDiv(output[2], side);
  const int64_t down = CeilDiv(output[1], side);
  const Range tiles = EvenPart(tiles_in_plane, blocks_in_plane, index % blocks_in_plane);
  block.tiles.reserve(tiles.size());
  for (int64_t tile = tiles.begin; tile < tiles.end; ++tile)
    block.tiles.push_back(
        {tile / across / down, tile / across % down * side, tile % across * side});
  return block;
}

}  // namespace lockstep
