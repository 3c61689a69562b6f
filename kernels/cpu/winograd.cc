#include "kernels/cpu/winograd.h"

#include <algorithm>
#include <cmath>

#include "kernels/cpu/panel.h"
#include "kernels/cpu/parts.h"
#include "kernels/cpu/vector_kernels.h"
#include "kernels/cpu/winograd_tiles.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/winograd.cc"
#include <hwy/foreach_target.h>

#include "kernels/cpu/winograd_points-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::HWY_NAMESPACE {
namespace {

using Block = WinogradTiles::Block;
constexpr int64_t kPanel = kPanelVectors * kLanes;

// Shares of SizeOfPoints. A result below the first has under four digits left. One ordinary result
// in 250 is that small too, so it takes several to show an outlier. Below the second, one is
// enough.
constexpr float kDoubtful = 1e-4F;
constexpr float kLost = 1e-5F;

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

// The stages of all three passes, for kTaps x kTaps taps. Each works on one block or one panel.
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
          MarkBelow(All(NAN), points, patch, channel, marks);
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

  // `excess` is [panels, input channels]: how many more than one in eight of the gradients are
  // doubtful, each weighted by its square's size. Sparse activations make some 0, and so doubtful.
  void CollectWeights(int64_t panel, const float* points, float* dweights, float* excess) const {
    HWY_ALIGN std::array<std::array<float, kLanes>, kPlane> taps;
    for (int64_t in = 0; in < spec_.in_channels; ++in) {
      Vector sum = All(0);
      for (int64_t tap = 0; tap < spec_.window.kernel[0]; ++tap) {
        for (int64_t lane = 0; lane < Columns(panel); lane += kLanes) {
          const FromPoints square{points + WeightRow(tap, in) + lane, tiles_.weight_point};
          const Vector size = SizeOfPoints(square);
          Vector doubtful = All(-kPlane / 8.0F);
          OnSquare<Collect<kTaps>>(square, [&](int row, int column, Vector value) HWY_ATTR {
            Store(value, taps[row * kTaps + column].data());
            doubtful = hn::Add(doubtful, IsBelow(value, hn::Mul(size, All(kDoubtful))));
          });
          sum = hn::MulAdd(doubtful, size, sum);
          for (int64_t out = 0; out < std::min(kLanes, Columns(panel) - lane); ++out) {
            float* to = dweights + conv_.WeightAt(panel * kPanel + lane + out, in, tap * kPlane);
#pragma GCC unroll 25
            for (int i = 0; i < kPlane; ++i) to[i] = taps[i][out];
          }
        }
      }
      excess[panel * spec_.in_channels + in] = hn::ReduceSum(Floats(), sum);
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
            width * spec_.out_channels, spec_.out_channels,
            std::min<int64_t>(kOutputs, height - row), std::min<int64_t>(kOutputs, width - column)};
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

// Scratch memory for so many blocks' inputs, panels' weights, and outputs.
class Points {
 public:
  Points(const WinogradTiles& tiles, int64_t inputs, int64_t weights, int64_t outputs,
         Scratch& scratch)
      : input_values_(kPoints * tiles.input_point),
        weight_values_(kPoints * tiles.weight_point),
        output_values_(kPoints * tiles.output_point),
        inputs_(scratch.Floats(inputs * input_values_ + weights * weight_values_ +
                               outputs * output_values_)),
        weights_(inputs_ + inputs * input_values_),
        outputs_(weights_ + weights * weight_values_) {}

  float* inputs(int64_t i) const { return inputs_ + i * input_values_; }
  float* weights(int64_t i) const { return weights_ + i * weight_values_; }
  float* outputs(int64_t i) const { return outputs_ + i * output_values_; }
  int64_t weight_values() const { return weight_values_; }

 private:
  const int64_t input_values_, weight_values_, output_values_;
  float *const inputs_, *const weights_, *const outputs_;
};

// With one block the threads share the panels, and with more the blocks.
template <int kTaps>
OutputMarks Forward(const Correlation& conv, const float* x, const float* weights,
                    const float* bias, float* y, Scratch& scratch, HeldWeights& held) {
  const WinogradTiles tiles(conv.spec, kLanes);
  const Stages<kTaps> stages(conv, tiles);
  OutputMarks marks(conv.spec);
  const int64_t panel_values = kPoints * tiles.weight_point;
  const auto evaluate_all = [&](void* to) {
    InParts(tiles.num_panels, panel_values, [&](Range panels) {
      for (int64_t panel = panels.begin; panel < panels.end; ++panel)
        stages.EvaluateWeights(panel, weights, static_cast<float*>(to) + panel * panel_values);
    });
  };
  const auto* all = static_cast<const float*>(held.Find(
      weights, conv.Order("tiles"), tiles.num_panels * panel_values * sizeof(float), evaluate_all));
  if (tiles.num_blocks() == 1) {
    const Block block = tiles.BlockAt(0);
    const int parts = NumParts(tiles.num_panels, panel_values);
    const Points points(tiles, 1, parts, parts, scratch);
    InParts(tiles.block_tiles, kPoints * tiles.input_tile,
            [&](Range some) { stages.SpreadInputs(block, some, x, points.inputs(0)); });
    ForEachPart(parts, tiles.num_panels, [&](int part, Range panels) {
      for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
        if (all == nullptr) stages.EvaluateWeights(panel, weights, points.weights(part));
        stages.MultiplyByWeights(block, panel, points.inputs(0),
                                 all == nullptr ? points.weights(part) : all + panel * panel_values,
                                 points.outputs(part));
        stages.CollectOutputs(block, panel, points.outputs(part), bias, y, marks);
      }
    });
    return marks;
  }
  const int parts = NumParts(tiles.num_blocks(), kPoints * tiles.input_point);
  const Points points(tiles, parts, tiles.num_panels, parts, scratch);
  if (all == nullptr) {
    evaluate_all(points.weights(0));
    all = points.weights(0);
  }
  ForEachPart(parts, tiles.num_blocks(), [&](int part, Range blocks) {
    for (int64_t index = blocks.begin; index < blocks.end; ++index) {
      const Block block = tiles.BlockAt(index);
      stages.SpreadInputs(block, {0, std::ssize(block.tiles)}, x, points.inputs(part));
      for (int64_t panel = 0; panel < tiles.num_panels; ++panel) {
        stages.MultiplyByWeights(block, panel, points.inputs(part), all + panel * panel_values,
                                 points.outputs(part));
        stages.CollectOutputs(block, panel, points.outputs(part), bias, y, marks);
      }
    }
  });
  return marks;
}

std::vector<int64_t> SpoiledChannels(int64_t channels, const std::vector<float>& excess) {
  std::vector<int64_t> spoiled;
  for (int64_t in = 0; in < channels; ++in) {
    float sum = 0;
    for (int64_t i = in; i < std::ssize(excess); i += channels) sum += excess[i];
    if (sum > 0 || !std::isfinite(sum)) spoiled.push_back(in);
  }
  return spoiled;
}

template <int kTaps>
std::vector<int64_t> BackwardWeights(const Correlation& conv, const float* x, const float* dy,
                                     float* dweights, Scratch& scratch) {
  const WinogradTiles tiles(conv.spec, kLanes);
  const Stages<kTaps> stages(conv, tiles);
  std::vector<float> excess(tiles.num_panels * conv.spec.in_channels);
  if (tiles.num_blocks() == 1) {
    const Block block = tiles.BlockAt(0);
    const int parts = NumParts(tiles.num_panels, kPoints * tiles.weight_point);
    const Points points(tiles, 1, parts, parts, scratch);
    InParts(tiles.block_tiles, kPoints * tiles.input_tile,
            [&](Range some) { stages.SpreadInputs(block, some, x, points.inputs(0)); });
    ForEachPart(parts, tiles.num_panels, [&](int part, Range panels) {
      if (block.taps.size() < conv.spec.window.kernel[0])
        std::fill_n(points.weights(part), points.weight_values(), 0.0F);
      for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
        stages.EvaluateGradients(block, panel, dy, points.outputs(part));
        stages.MultiplyByGradients(block, panel, points.inputs(0), points.outputs(part),
                                   /*adds=*/false, points.weights(part));
        stages.CollectWeights(panel, points.weights(part), dweights, excess.data());
      }
    });
    return SpoiledChannels(conv.spec.in_channels, excess);
  }
  // Each part has sums of its own, which must not take more than 256 MB together.
  const int64_t sum_values = tiles.num_panels * kPoints * tiles.weight_point;
  const auto parts = static_cast<int>(std::clamp<int64_t>(
      (1 << 26) / sum_values, 1, NumParts(tiles.num_blocks(), kPoints * tiles.input_point)));
  const Points points(tiles, parts, parts * tiles.num_panels, parts, scratch);
  const auto sums = [&](int part, int64_t panel) {
    return points.weights(part * tiles.num_panels + panel);
  };
  ForEachPart(parts, tiles.num_blocks(), [&](int part, Range blocks) {
    std::fill_n(sums(part, 0), sum_values, 0.0F);
    for (int64_t index = blocks.begin; index < blocks.end; ++index) {
      const Block block = tiles.BlockAt(index);
      stages.SpreadInputs(block, {0, std::ssize(block.tiles)}, x, points.inputs(part));
      for (int64_t panel = 0; panel < tiles.num_panels; ++panel) {
        stages.EvaluateGradients(block, panel, dy, points.outputs(part));
        stages.MultiplyByGradients(block, panel, points.inputs(part), points.outputs(part),
                                   /*adds=*/true, sums(part, panel));
      }
    }
  });
  InParts(tiles.num_panels, points.weight_values(), [&](Range panels) {
    for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
      for (int part = 1; part < parts; ++part)
        VectorAdd(points.weight_values(), DevicePtr(sums(0, panel)), DevicePtr(sums(part, panel)),
                  DevicePtr(sums(0, panel)));
      stages.CollectWeights(panel, sums(0, panel), dweights, excess.data());
    }
  });
  return SpoiledChannels(conv.spec.in_channels, excess);
}

}  // namespace

OutputMarks ConvByTiles(const Correlation& conv, const float* x, const float* weights,
                        const float* bias, float* y, Scratch& scratch, HeldWeights& held) {
  return (conv.spec.window.kernel[2] == 3 ? Forward<3> : Forward<5>)(conv, x, weights, bias, y,
                                                                     scratch, held);
}

std::vector<int64_t> WeightsByTiles(const Correlation& conv, const float* x, const float* dy,
                                    float* dweights, Scratch& scratch) {
  return (conv.spec.window.kernel[2] == 3 ? BackwardWeights<3>
                                          : BackwardWeights<5>)(conv, x, dy, dweights, scratch);
}

}  // namespace lockstep::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep {

HWY_EXPORT(ConvByTiles);
HWY_EXPORT(WeightsByTiles);

bool SuitsWinograd(const ConvSpec& spec) {
  const Window& window = spec.window;
  const int64_t taps = window.kernel[2];
  // On a smaller input some taps meet only padding, and their gradient must be exactly 0.
  if (!Correlation::Describes(spec) || window.stride != kOnes || (taps != 3 && taps != 5) ||
      window.kernel[1] != taps || std::min(window.input[1], window.input[2]) < taps)
    return false;
  // What it costs to transform a value at a point, and a weight, as measured in products.
  constexpr double kValueCost = 8;
  constexpr double kWeightCost = 16;
  const WinogradTiles tiles(spec, VectorLanes());
  const auto in = static_cast<double>(window.kernel[0] * spec.in_channels);
  const auto spread = static_cast<double>(window.kernel[0] * tiles.input_tap);
  const auto out = static_cast<double>(RoundUp(spec.out_channels, VectorLanes()));
  const double by_tiles = 36 * (static_cast<double>(tiles.output[0] * tiles.tiles_in_plane) *
                                    (in * out + kValueCost * (spread + out)) +
                                kWeightCost * in * out);
  const double direct =
      static_cast<double>(spec.batch * Volume(tiles.output) * taps * taps) * in * out;
  return by_tiles < 0.8 * direct;
}

OutputMarks WinogradConv(const Correlation& conv, const float* x, const float* weights,
                         const float* bias, float* y, Scratch& scratch, HeldWeights& held) {
  return HWY_DYNAMIC_DISPATCH(ConvByTiles)(conv, x, weights, bias, y, scratch, held);
}

std::vector<int64_t> WinogradBackwardWeights(const ConvSpec& spec, const float* x, const float* dy,
                                             float* dweights, Scratch& scratch) {
  return HWY_DYNAMIC_DISPATCH(WeightsByTiles)(Correlation::Forward(spec), x, dy, dweights, scratch);
}

}  // namespace lockstep
#endif
