// What Winograd's method does to one block of tiles or one panel of channels. It is compiled once
// for each instruction set.

#if defined(LOCKSTEP_WINOGRAD_STAGES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LOCKSTEP_WINOGRAD_STAGES_INL_H
#undef LOCKSTEP_WINOGRAD_STAGES_INL_H
#else
#define LOCKSTEP_WINOGRAD_STAGES_INL_H
#endif

#include <algorithm>
#include <vector>

#include "kernels/cpu/output_marks.h"
#include "kernels/cpu/panel.h"
#include "kernels/cpu/winograd_points-inl.h"
#include "kernels/cpu/winograd_tiles.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::HWY_NAMESPACE {

using Block = WinogradTiles::Block;
inline constexpr int64_t kPanel = kPanelVectors * kLanes;

// Shares of SizeOfPoints. A result below the first has under four digits left. So has one ordinary
// result in 250, and it takes several to show an outlier. An output below the second is always
// redone.
inline constexpr float kDoubtful = 1e-4F;
inline constexpr float kLost = 1e-5F;
// A weight's gradient below this becomes the 0 that it most likely is. Adam would magnify the
// noise.
inline constexpr float kNoise = 4e-7F;

// Of some weights' gradients. Sparse activations make a few 0, which look lost too.
struct Losses {
  float count = 0;
  // How many more are lost than one for two filters, each weighted by its square's size.
  float excess = 0;
};

struct FromPoints {
  HWY_INLINE Vector operator()(int row, int column) const {
    return Load(first + (row * kSide + column) * stride);
  }
  const float* first;
  int64_t stride;
};

struct ToPoints {
  HWY_INLINE void operator()(int row, int column, Vector value) const {
    Store(value, first + (row * kSide + column) * stride);
  }
  float* first;
  int64_t stride;
};

// The stages of all three passes, for kTaps x kTaps taps.
template <int kTaps>
class Stages {
 public:
  Stages(const Correlation& conv, const WinogradTiles& tiles)
      : conv_(conv), spec_(conv.spec), tiles_(tiles), zeros_(spec_.in_channels) {}

  void SpreadInputs(const Block& block, Range tiles, const float* x, float* inputs) const {
    const Window& window = spec_.window;
    const int64_t channels = spec_.in_channels;
    std::array<std::array<const float*, kSide>, kSide> places;
    for (int64_t i = tiles.begin; i < tiles.end; ++i) {
      const WinogradTiles::Tile tile = block.tiles[i];
      for (int64_t tap = block.taps.begin; tap < block.taps.end; ++tap) {
        const int64_t plane = tile.sample * window.input[0] + block.depth + tap - window.padding[0];
        for (int row = 0; row < kSide; ++row) {
          const int64_t h = tile.row + row - window.padding[1];
          for (int column = 0; column < kSide; ++column) {
            const int64_t w = tile.column + column - window.padding[2];
            places[row][column] =
                h >= 0 && h < window.input[1] && w >= 0 && w < window.input[2]
                    ? x + ((plane * window.input[1] + h) * window.input[2] + w) * channels
                    : zeros_.data();
          }
        }
        float* to = inputs + i * tiles_.input_tile + tap * tiles_.input_tap;
        for (int64_t c = 0; c < channels; c += kLanes) {
          OnSquare<Spread>(
              [&](int row, int column)
                  HWY_ATTR { return LoadFirst(places[row][column] + c, channels - c); },
              ToPoints{to + c, tiles_.input_point});
        }
      }
    }
  }

  // Lanes past the last channel repeat it.
  void EvaluateWeights(int64_t panel, const float* weights, float* points) const {
    const hn::RebindToSigned<Floats> indices;
    const int64_t direction = conv_.is_flipped ? -1 : 1;
    for (int64_t lane = 0; lane < Columns(panel); lane += kLanes) {
      const auto offsets =
          hn::Mul(hn::Min(hn::Iota(indices, 0),
                          hn::Set(indices, static_cast<int32_t>(Columns(panel) - lane - 1))),
                  hn::Set(indices, static_cast<int32_t>(conv_.out_stride)));
      for (int64_t in = 0; in < spec_.in_channels; ++in) {
        for (int64_t tap = 0; tap < spec_.window.kernel[0]; ++tap) {
          const float* first = weights + conv_.WeightAt(panel * kPanel + lane, in, tap * kPlane);
          OnSquare<Evaluate<kTaps>>(
              [&](int row, int column) HWY_ATTR {
                return hn::GatherIndex(Floats(), first + direction * (row * kTaps + column),
                                       offsets);
              },
              ToPoints{points + WeightRow(tap, in) + lane, tiles_.weight_point});
        }
      }
    }
  }

  void MultiplyByWeights(const Block& block, int64_t panel, const float* inputs,
                         const float* weights, float* outputs) const {
    for (int point = 0; point < kPoints; ++point) {
      Multiply({.rows = std::ssize(block.tiles),
                .columns = Columns(panel),
                .runs = block.taps.size(),
                .steps = spec_.in_channels,
                .a = inputs + point * tiles_.input_point + block.taps.begin * tiles_.input_tap,
                .a_run = tiles_.input_tap,
                .a_step = 1,
                .a_row = tiles_.input_tile,
                .b = weights + point * tiles_.weight_point + WeightRow(block.taps.begin, 0),
                .b_run = WeightRow(1, 0),
                .b_step = kPanel,
                .c = outputs + point * tiles_.output_point,
                .c_row = kPanel});
    }
  }

  void CollectOutputs(const Block& block, int64_t panel, const float* outputs, const float* bias,
                      float* y, OutputMarks& marks) const {
    for (int64_t i = 0; i < std::ssize(block.tiles); ++i) {
      const Patch patch = PatchOf(block, i);
      for (int64_t lane = 0; lane < Columns(panel); lane += kLanes) {
        const int64_t channel = panel * kPanel + lane;
        const int64_t count = std::min(kLanes, spec_.out_channels - channel);
        const Vector shift = bias == nullptr ? All(0) : LoadFirst(bias + channel, count);
        const FromPoints points{outputs + i * kPanel + lane, tiles_.output_point};
        const Vector size = SizeOfPoints(points);
        Vector doubtful = All(0);
        Vector smallest = size;
        OnSquare<Collect<kOutputs>>(points, [&](int row, int column, Vector value) HWY_ATTR {
          if (!patch.Has(row, column)) return;
          StoreFirst(hn::Add(value, shift), y + patch.At(row, column) + channel, count);
          doubtful = hn::Add(doubtful, IsBelow(value, hn::Mul(size, All(kDoubtful))));
          smallest = hn::Min(smallest, hn::Abs(value));
        });
        // An outlier spoils at least one position, and mostly in nearly all channels.
        doubtful = hn::IfThenElseZero(hn::FirstN(Floats(), count), doubtful);
        if (hn::ReduceSum(Floats(), doubtful) >= 0.75F * static_cast<float>(count)) {
          MarkBelow(hn::Mul(size, All(kDoubtful)), points, patch, channel, marks);
        } else if (!hn::AllTrue(Floats(), hn::Ge(smallest, hn::Mul(size, All(kLost))))) {
          MarkBelow(hn::Mul(size, All(kLost)), points, patch, channel, marks);
        }
      }
    }
  }

  void EvaluateGradients(const Block& block, int64_t panel, const float* dy, float* outputs) const {
    for (int64_t i = 0; i < std::ssize(block.tiles); ++i) {
      const Patch patch = PatchOf(block, i);
      for (int64_t lane = 0; lane < Columns(panel); lane += kLanes) {
        const int64_t channel = panel * kPanel + lane;
        const int64_t count = spec_.out_channels - channel;
        OnSquare<Evaluate<kOutputs>>(
            [&](int row, int column) HWY_ATTR {
              return patch.Has(row, column) ? LoadFirst(dy + patch.At(row, column) + channel, count)
                                            : All(0);
            },
            ToPoints{outputs + i * kPanel + lane, tiles_.output_point});
      }
    }
  }

  // It leaves out the depth taps that the block lacks.
  void MultiplyByGradients(const Block& block, int64_t panel, const float* inputs,
                           const float* outputs, bool adds, float* weights) const {
    for (int point = 0; point < kPoints; ++point) {
      for (int64_t tap = block.taps.begin; tap < block.taps.end; ++tap) {
        float* sums = weights + point * tiles_.weight_point + WeightRow(tap, 0);
        Multiply({.rows = spec_.in_channels,
                  .columns = Columns(panel),
                  .steps = std::ssize(block.tiles),
                  .a = inputs + point * tiles_.input_point + tap * tiles_.input_tap,
                  .a_step = tiles_.input_tile,
                  .a_row = 1,
                  .b = outputs + point * tiles_.output_point,
                  .b_step = kPanel,
                  .c = sums,
                  .c_row = kPanel,
                  .addend = adds ? sums : nullptr,
                  .addend_row = kPanel});
      }
    }
  }

  // `losses` is [panels, input channels].
  void CollectWeights(int64_t panel, const float* points, float* dweights, Losses* losses) const {
    HWY_ALIGN std::array<std::array<float, kLanes>, kPlane> taps;
    const float allowed = 0.5F / static_cast<float>(spec_.window.kernel[0]);
    for (int64_t in = 0; in < spec_.in_channels; ++in) {
      Vector count = All(0);
      Vector excess = All(0);
      for (int64_t tap = 0; tap < spec_.window.kernel[0]; ++tap) {
        for (int64_t lane = 0; lane < Columns(panel); lane += kLanes) {
          const FromPoints square{points + WeightRow(tap, in) + lane, tiles_.weight_point};
          const Vector size = SizeOfPoints(square);
          Vector lost = All(0);
          OnSquare<Collect<kTaps>>(square, [&](int row, int column, Vector value) HWY_ATTR {
            const auto is_noise = hn::Lt(hn::Abs(value), hn::Mul(size, All(kNoise)));
            Store(hn::IfThenZeroElse(is_noise, value), taps[row * kTaps + column].data());
            lost = hn::Add(lost, IsBelow(value, hn::Mul(size, All(kLost))));
          });
          count = hn::Add(count, lost);
          excess = hn::MulAdd(hn::Sub(lost, All(allowed)), size, excess);
          for (int64_t out = 0; out < std::min(kLanes, Columns(panel) - lane); ++out) {
            float* to = dweights + conv_.WeightAt(panel * kPanel + lane + out, in, tap * kPlane);
#pragma GCC unroll 25
            for (int i = 0; i < kPlane; ++i) to[i] = taps[i][out];
          }
        }
      }
      losses[panel * spec_.in_channels + in] = {hn::ReduceSum(Floats(), count),
                                                hn::ReduceSum(Floats(), excess)};
    }
  }

 private:
  static constexpr int kPlane = kTaps * kTaps;
  static constexpr int kOutputs = kSide + 1 - kTaps;

  // A tile's outputs, which the edge may cut short.
  struct Patch {
    bool Has(int row, int column) const { return row < rows && column < columns; }
    int64_t At(int row, int column) const {
      return first + row * row_stride + column * column_stride;
    }
    int64_t first, row_stride, column_stride, rows, columns;
  };

  Patch PatchOf(const Block& block, int64_t i) const {
    const auto [sample, row, column] = block.tiles[i];
    const auto [depth, height, width] = tiles_.output;
    return {(((sample * depth + block.depth) * height + row) * width + column) * spec_.out_channels,
            width * spec_.out_channels, spec_.out_channels, height - row, width - column};
  }

  HWY_NOINLINE void MarkBelow(Vector least, const FromPoints& points, const Patch& patch,
                              int64_t channel, OutputMarks& marks) const {
    const auto is_there = hn::FirstN(Floats(), std::min(kLanes, spec_.out_channels - channel));
    OnSquare<Collect<kOutputs>>(points, [&](int row, int column, Vector value) HWY_ATTR {
      const uint64_t lanes =
          hn::BitsFromMask(Floats(), hn::AndNot(hn::Ge(hn::Abs(value), least), is_there));
      if (lanes != 0 && patch.Has(row, column))
        marks.Add(patch.At(row, column) / spec_.out_channels, channel, lanes);
    });
  }

  int64_t Columns(int64_t panel) const {
    return std::min(kPanel, spec_.out_channels - panel * kPanel);
  }
  int64_t WeightRow(int64_t tap, int64_t in) const {
    return (tap * spec_.in_channels + in) * kPanel;
  }

  const Correlation& conv_;
  const ConvSpec& spec_;
  const WinogradTiles& tiles_;
  const std::vector<float> zeros_;
};

}  // namespace lockstep::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
