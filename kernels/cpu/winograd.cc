#include "kernels/cpu/winograd.h"

#include <algorithm>
#include <cmath>

#include "kernels/cpu/parts.h"
#include "kernels/cpu/vector_kernels.h"
#include "kernels/cpu/winograd_tiles.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/winograd.cc"
#include <hwy/foreach_target.h>

#include "kernels/cpu/winograd_stages-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::HWY_NAMESPACE {
namespace {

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

// Gradients also look lost by chance, or by being 0, so they count only beside outliers. Gradients
// of outputs often span as much without harm, so for them it takes many lost ones.
std::vector<int64_t> SpoiledChannels(const ConvSpec& spec, const float* x, const float* dy,
                                     const std::vector<Losses>& losses) {
  const int64_t channels = spec.in_channels;
  std::vector<Losses> sums(channels);
  for (int64_t i = 0; i < std::ssize(losses); ++i) {
    sums[i % channels].count += losses[i].count;
    sums[i % channels].excess += losses[i].excess;
  }
  const std::vector<bool> in_x =
      std::ranges::any_of(sums, [](const Losses& sum) { return sum.count > 0; })
          ? VectorFindOutliers(spec.input_values() / channels, channels, x)
          : std::vector<bool>(channels);
  const bool in_dy = std::ranges::any_of(sums, [](const Losses& sum) { return sum.excess > 0; }) &&
                     std::ranges::count(VectorFindOutliers(spec.output_values() / spec.out_channels,
                                                           spec.out_channels, dy),
                                        true) > 0;
  std::vector<int64_t> spoiled;
  for (int64_t in = 0; in < channels; ++in) {
    const auto [count, excess] = sums[in];
    if ((in_x[in] && count > 0) || (in_dy && excess > 0) || !std::isfinite(excess))
      spoiled.push_back(in);
  }
  return spoiled;
}

template <int kTaps>
std::vector<int64_t> BackwardWeights(const Correlation& conv, const float* x, const float* dy,
                                     float* dweights, Scratch& scratch) {
  const WinogradTiles tiles(conv.spec, kLanes);
  const Stages<kTaps> stages(conv, tiles);
  std::vector<Losses> losses(tiles.num_panels * conv.spec.in_channels);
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
        stages.CollectWeights(panel, points.weights(part), dweights, losses.data());
      }
    });
    return SpoiledChannels(conv.spec, x, dy, losses);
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
      stages.CollectWeights(panel, sums(0, panel), dweights, losses.data());
    }
  });
  return SpoiledChannels(conv.spec, x, dy, losses);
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
