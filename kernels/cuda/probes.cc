#include "kernels/cuda/probes.h"

#include <cmath>

namespace lockstep::cuda {
namespace {

constexpr float kFloat32Tolerance = 1e-4F;

template <typename Spec>
Spec WithBatch(Spec spec, int64_t batch) {
  spec.batch = batch;
  return spec;
}

// "[128, 64, 56, 56] with a window of [3, 3] and a stride of [2, 2]"
std::string WindowText(int64_t batch, int64_t channels, const Window& window) {
  const auto axes = [&](const Dims& dims) {
    return std::span(dims).last(window.is_flat() ? 2 : 3);
  };
  Shape input = {batch, channels};
  for (const int64_t size : axes(window.input)) input.push_back(size);
  return absl::StrCat(
      ShapeText(input), " with a window of ", ShapeText(axes(window.kernel)),
      window.stride == kOnes ? "" : " and a stride of " + ShapeText(axes(window.stride)),
      window.dilation == kOnes ? "" : " and a dilation of " + ShapeText(axes(window.dilation)));
}

}  // namespace

// In float32 the inputs have all their digits, so that a use of TF32 shows. Where TF32 is allowed
// they have so few that its products are exact, and the tolerance can stay small.
Probe ConvProbe(const ConvSpec& spec, ConvPass pass, bool allows_tf32) {
  constexpr std::array kResults = {"output", "input's gradient", "weights' gradient"};
  const auto set_up = [=](ProbeArrays& arrays, int64_t batch) {
    const ConvSpec sizes = WithBatch(spec, batch);
    const auto array = [&](int64_t count, ConvPass writer) {
      return pass == writer ? arrays.Output(count)
                            : arrays.Input(count, {.levels = allows_tf32 ? 256.0F : 0});
    };
    const DevicePtr x = array(sizes.input_values(), ConvPass::kBackwardData);
    const DevicePtr weights = array(sizes.weight_values(), ConvPass::kBackwardWeights);
    const DevicePtr y = array(sizes.output_values(), ConvPass::kForward);
    return [=](Kernels& kernels) {
      if (pass == ConvPass::kForward) kernels.Conv(sizes, x, weights, {}, y);
      if (pass == ConvPass::kBackwardData) kernels.ConvBackwardData(sizes, y, weights, x);
      if (pass == ConvPass::kBackwardWeights) kernels.ConvBackwardWeights(sizes, x, y, weights, {});
    };
  };
  return {absl::StrCat("the ", kResults[static_cast<size_t>(pass)], " of a convolution of ",
                       WindowText(spec.batch, spec.in_channels, spec.window), " to ",
                       spec.out_channels, " channels"),
          allows_tf32 ? 2e-3F : kFloat32Tolerance, spec.batch, 2, set_up};
}

// Probes are seeded and digested in floats, so the operation converts on its way in and out. The
// tolerance lets each result be rounded to the next bfloat16.
Probe Bfloat16ConvProbe(const ConvSpec& spec, ConvPass pass) {
  Probe probe = ConvProbe(spec, pass, /*allows_tf32=*/true);
  probe.operation += " in bfloat16";
  probe.tolerance = 1e-2F;
  probe.set_up = [=](ProbeArrays& arrays, int64_t batch) {
    const ConvSpec sizes = WithBatch(spec, batch);
    const auto array = [&](int64_t count, ConvPass writer) {
      return pass == writer ? arrays.Output(count) : arrays.Input(count);
    };
    const int64_t inputs = sizes.input_values();
    const int64_t outputs = sizes.output_values();
    const DevicePtr wide_x = array(inputs, ConvPass::kBackwardData);
    const DevicePtr weights = array(sizes.weight_values(), ConvPass::kBackwardWeights);
    const DevicePtr wide_y = array(outputs, ConvPass::kForward);
    const DevicePtr x = arrays.State(CeilDiv(inputs, 2)).Holding(/*bfloat16=*/true);
    const DevicePtr y = arrays.State(CeilDiv(outputs, 2)).Holding(/*bfloat16=*/true);
    return [=](Kernels& kernels) {
      kernels.Round(inputs, wide_x, x);
      kernels.Round(outputs, wide_y, y);
      if (pass == ConvPass::kForward) {
        kernels.Conv(sizes, x, weights, {}, y);
        kernels.Round(outputs, y, wide_y);
      } else if (pass == ConvPass::kBackwardData) {
        kernels.ConvBackwardData(sizes, y, weights, x);
        kernels.Round(inputs, x, wide_x);
      } else {
        kernels.ConvBackwardWeights(sizes, x, y, weights, {});
      }
    };
  };
  return probe;
}

// The input has ties, since only the first of equal maxima may get the gradient.
Probe PoolProbe(const PoolSpec& spec) {
  const auto set_up = [=](ProbeArrays& arrays, int64_t batch) {
    const PoolSpec sizes = WithBatch(spec, batch);
    const PoolArrays forward = {
        arrays.Input(sizes.input_values(), {.levels = spec.kind == PoolSpec::kMax ? 16.0F : 0}),
        arrays.Output(sizes.output_values()), arrays.State(sizes.output_values())};
    const DevicePtr dy = arrays.Input(sizes.output_values());
    const DevicePtr dx = arrays.Output(sizes.input_values());
    return [=](Kernels& kernels) {
      kernels.Pool(sizes, forward);
      kernels.PoolBackward(sizes, forward, dy, dx);
    };
  };
  return {"the pooling of " + WindowText(spec.batch, spec.channels, spec.window), kFloat32Tolerance,
          spec.batch, 2, set_up};
}

Probe BatchNormProbe(const Normalization& sizes) {
  const auto set_up = [=](ProbeArrays& arrays, int64_t batch) {
    Normalization norm = WithBatch(sizes, batch);
    const int64_t values = norm.rows() * norm.channels;
    norm.x = arrays.Input(values, {.centre = 0.5F});
    norm.scale = arrays.Input(norm.channels, {.spread = 0.5F, .centre = 1});
    norm.shift = arrays.Input(norm.channels);
    norm.mean = arrays.State(norm.channels);
    norm.variance = arrays.State(norm.channels);
    const DevicePtr y = arrays.Output(values);
    const DevicePtr means = arrays.Output(norm.channels);
    const DevicePtr variances = arrays.Output(norm.channels);
    const NormalizationGradients gradients = {arrays.Input(values), arrays.Output(values),
                                              arrays.Output(norm.channels),
                                              arrays.Output(norm.channels)};
    return [=](Kernels& kernels) {
      // The run before has left the right statistics there.
      for (const DevicePtr old : {norm.mean, norm.variance}) kernels.Fill(norm.channels, NAN, old);
      kernels.BatchNorm(norm, /*training=*/true, y);
      kernels.BatchNormBackward(norm, gradients);
      kernels.SumStatistics(norm, means, variances);
    };
  };
  return {"a BatchNorm of " + ShapeText(Shape{sizes.batch, sizes.channels, sizes.positions}),
          kFloat32Tolerance, sizes.batch, 1 + kFewestBatchNormRows / sizes.positions, set_up};
}

// The weights are small enough that an error dies away along the sequence.
Probe RnnProbe(const SequenceSpec& spec, bool has_h0, bool has_c0, bool allows_tf32) {
  const int64_t features = spec.from_input.in_channels;
  const int64_t hidden = spec.from_state.in_channels;
  const int64_t gates = spec.from_state.out_channels;
  const bool is_lstm = spec.kind == CellStep::kLstm;
  const auto set_up = [=](ProbeArrays& arrays, int64_t batch) {
    const SequenceSpec sizes = WithBatch(spec, batch);
    SequenceArrays forward = {.state = arrays.State(StepwiseStateValues(sizes) + kStepwisePadding)};
    SequenceArrays gradients;
    const auto given = [&](DevicePtr SequenceArrays::* array, int64_t count, int64_t fan_in = 1) {
      forward.*array = arrays.Input(count, {.spread = 1 / std::sqrt(static_cast<float>(fan_in))});
      gradients.*array = arrays.Output(count);
    };
    const auto computed = [&](DevicePtr SequenceArrays::* array, int64_t count) {
      forward.*array = arrays.Output(count);
      gradients.*array = arrays.Input(count);
    };
    given(&SequenceArrays::x, batch * spec.steps * features);
    if (has_h0) given(&SequenceArrays::h0, batch * hidden);
    if (has_c0) given(&SequenceArrays::c0, batch * hidden);
    given(&SequenceArrays::input_weights, gates * features, features);
    given(&SequenceArrays::state_weights, gates * hidden, hidden);
    given(&SequenceArrays::input_bias, gates, 4);
    given(&SequenceArrays::state_bias, gates, 4);
    computed(&SequenceArrays::y, batch * spec.steps * hidden);
    computed(&SequenceArrays::last_h, batch * hidden);
    if (is_lstm) computed(&SequenceArrays::last_c, batch * hidden);
    return [=](Kernels& kernels) {
      kernels.Sequence(sizes, forward);
      kernels.SequenceBackward(sizes, forward, gradients);
    };
  };
  return {absl::StrCat(is_lstm ? "an LSTM" : "a GRU", " of ", hidden, " units on ",
                       ShapeText(Shape{spec.batch, spec.steps, features})),
          allows_tf32 ? 1e-2F : kFloat32Tolerance, spec.batch, 2, set_up};
}

std::vector<Probe> TinyProbes(bool allows_tf32) {
  constexpr Window kWindow = {{1, 7, 6}, {1, 3, 2}, {1, 2, 1}, {0, 1, 0}};
  std::vector<Probe> probes = {
      PoolProbe({PoolSpec::kMax, 2, 5, kWindow}), BatchNormProbe({2, 150, 5, 1e-5F}),
      RnnProbe({.batch = 2, .steps = 3, .from_input = {1, 5, 28}, .from_state = {1, 7, 28}},
               /*has_h0=*/true, /*has_c0=*/true, allows_tf32)};
  for (const ConvPass pass :
       {ConvPass::kForward, ConvPass::kBackwardData, ConvPass::kBackwardWeights}) {
    probes.push_back(ConvProbe({2, 4, 6, 2, kWindow}, pass, allows_tf32));
    probes.push_back(ConvProbe({2, 24, 16}, pass, allows_tf32));
  }
  return probes;
}

}  // namespace lockstep::cuda
