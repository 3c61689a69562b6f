#include "kernels/cuda/own_kernels.h"

#include "kernels/cuda/unfolded_conv.h"

namespace lockstep::cuda {
namespace {

LayerNormRows RowsOf(const Normalization& norm, DevicePtr dy) {
  return {norm.channels,   norm.epsilon,   norm.x.as(),        norm.scale.as(),
          norm.shift.as(), norm.mean.as(), norm.variance.as(), dy.as()};
}

BatchNormTerm ColumnsOf(const Normalization& norm, const float* factor) {
  return {norm.channels,   norm.x,          norm.mean.as(), factor,
          norm.scale.as(), norm.shift.as(), norm.rectifies};
}

int32_t* ChoicesOf(const PoolSpec& spec, const PoolArrays& arrays) {
  return spec.kind == PoolSpec::kMax ? arrays.choices.as<int32_t>() : nullptr;
}

}  // namespace

// A tree of passes, whose shape depends on the sizes alone.
template <typename Term>
void OwnKernels::SumColumns(int64_t rows, int64_t width, const Term& term, DevicePtr sums,
                            float factor, int pass) {
  constexpr int64_t kTermsPerThread = 128;
  const int64_t parts = std::min(CeilDiv(rows, kTermsPerThread), Memory::kPartialValues / width);
  if (parts <= 1) {
    context_.Launch(width, ColumnSumKernel<Term>{term, rows, width, 1, factor, sums.as()});
    return;
  }
  const DevicePtr partial = memory_.partial_sums() + pass % 2 * Memory::kPartialValues;
  context_.Launch(parts * width, ColumnSumKernel<Term>{term, rows, width, parts, 1, partial.as()});
  SumColumns(parts, width, StoredTerm{width, partial}, sums, factor, pass + 1);
}

void OwnKernels::Fill(int64_t count, float value, DevicePtr to) {
  context_.Launch(count, FillKernel{value, to.as()});
}

void OwnKernels::CopyRows(int64_t rows, int64_t width, DevicePtr from, int64_t from_stride,
                          DevicePtr to, int64_t to_stride) {
  if (from_stride == width && to_stride == width) {
    context_.Launch(rows * width, CopyKernel{from.as(), to.as()});
  } else {
    context_.Launch(rows * width,
                    CopyRowsKernel{width, from_stride, to_stride, from.as(), to.as()});
  }
}

void OwnKernels::Transpose(int64_t outer, int64_t a, int64_t b, int64_t inner, DevicePtr from,
                           DevicePtr to) {
  context_.Launch(outer * a * b * inner, TransposeKernel{a, b, inner, from, to});
}

void OwnKernels::Add(int64_t count, DevicePtr a, DevicePtr b, DevicePtr sum) {
  context_.Launch(count, AddKernel{0, a, b, sum});
}

void OwnKernels::Scale(int64_t count, float factor, DevicePtr from, DevicePtr to) {
  context_.Launch(count, ScaleKernel{factor, from.as(), to.as()});
}

void OwnKernels::Round(int64_t count, DevicePtr from, DevicePtr to) {
  context_.Launch(count, RoundKernel{from, to});
}

void OwnKernels::NormalizeBytes(const ByteScaling& scaling, DevicePtr bytes, DevicePtr to) {
  context_.Launch(scaling.values(), NormalizeBytesKernel{scaling, bytes.as<uint8_t>(), to.as()});
}

void OwnKernels::SumRows(int64_t rows, int64_t width, DevicePtr from, DevicePtr sums) {
  SumColumns(rows, width, StoredTerm{width, from}, sums);
}

void OwnKernels::AddBias(const ConvSpec& spec, DevicePtr bias, DevicePtr y) {
  if (bias) context_.Launch(spec.output_values(), AddKernel{spec.out_channels, y, bias, y});
}

void OwnKernels::SumBias(const ConvSpec& spec, DevicePtr dy, DevicePtr dbias) {
  if (dbias) SumRows(spec.output_values() / spec.out_channels, spec.out_channels, dy, dbias);
}

// cuBLAS gets floats, so arrays of bfloat16 are widened first and rounded afterwards.
std::array<DevicePtr, 3> OwnKernels::AsFloats(const ConvSpec& spec, std::array<DevicePtr, 3> arrays,
                                              size_t written) {
  if (!arrays[0].is_bfloat16()) return arrays;
  const std::array sizes = {spec.input_values(), spec.weight_values(), spec.output_values()};
  DevicePtr next = memory_.Widened(sizes[0] + sizes[1] + sizes[2] + 2 * Memory::kAlignValues);
  for (size_t i = 0; i < arrays.size(); ++i) {
    if (i != written) Round(sizes[i], arrays[i], next);
    arrays[i] = std::exchange(next, next + RoundUp(sizes[i], Memory::kAlignValues));
  }
  return arrays;
}

void OwnKernels::Conv(const ConvSpec& spec, DevicePtr x, DevicePtr weights, DevicePtr bias,
                      DevicePtr y) {
  const auto [input, filter, output] = AsFloats(spec, {x, weights, y}, /*written=*/2);
  UnfoldedConv(context_, memory_, spec).Forward(input, filter, output);
  AddBias(spec, bias, output);
  Copy(spec.output_values(), output, y);
}

void OwnKernels::ConvBackwardData(const ConvSpec& spec, DevicePtr dy, DevicePtr weights,
                                  DevicePtr dx) {
  const auto [input, filter, output] = AsFloats(spec, {dx, weights, dy}, /*written=*/0);
  UnfoldedConv(context_, memory_, spec).BackwardData(output, filter, input);
  Copy(spec.input_values(), input, dx);
}

void OwnKernels::ConvBackwardWeights(const ConvSpec& spec, DevicePtr x, DevicePtr dy,
                                     DevicePtr dweights, DevicePtr dbias) {
  const auto [input, unused, output] = AsFloats(spec, {x, dweights, dy}, /*written=*/1);
  UnfoldedConv(context_, memory_, spec).BackwardWeights(input, output, dweights);
  SumBias(spec, dy, dbias);
}

void OwnKernels::Pool(const PoolSpec& spec, const PoolArrays& arrays) {
  context_.Launch(spec.output_values(), PoolKernel{Slide(spec.window), spec.channels, arrays.x,
                                                   arrays.y, ChoicesOf(spec, arrays)});
}

void OwnKernels::PoolBackward(const PoolSpec& spec, const PoolArrays& forward, DevicePtr dy,
                              DevicePtr dx) {
  context_.Launch(spec.input_values(), PoolBackwardKernel{Slide(spec.window), spec.channels,
                                                          ChoicesOf(spec, forward), dy, dx});
}

void OwnKernels::Activate(Activation kind, int64_t count, DevicePtr x, DevicePtr y) {
  context_.Launch(count, ActivateKernel{kind, x, {}, y});
}

void OwnKernels::ActivateBackward(Activation kind, int64_t count, DevicePtr y, DevicePtr dy,
                                  DevicePtr dx) {
  context_.Launch(count, ActivateKernel{kind, y, dy, dx});
}

void OwnKernels::BatchNorm(const Normalization& norm, bool training, DevicePtr y) {
  const auto rows = static_cast<float>(norm.rows());
  // In inference the variance is the model's, and must stay as it is.
  float* factor = (training ? norm.variance : memory_.Workspace(norm.channels)).as();
  const BatchNormTerm columns = ColumnsOf(norm, factor);
  if (training) {
    SumColumns(norm.rows(), norm.channels, StoredTerm{norm.channels, norm.x}, norm.mean, 1 / rows);
    SumColumns(norm.rows(), norm.channels, columns, norm.variance, 1 / rows);
  }
  context_.Launch(norm.channels, InverseDeviationKernel{norm.epsilon, norm.variance.as(), factor});
  context_.Launch(norm.rows() * norm.channels, BatchNormKernel{columns, norm.addend, y});
}

void OwnKernels::BatchNormBackward(const Normalization& norm,
                                   const NormalizationGradients& gradients) {
  BatchNormTerm columns = ColumnsOf(norm, norm.variance.as());
  columns.y = gradients.y;
  columns.dy = gradients.dy;
  columns.kind = BatchNormTerm::kShiftGradient;
  SumColumns(norm.rows(), norm.channels, columns, gradients.dshift);
  columns.kind = BatchNormTerm::kScaleGradient;
  SumColumns(norm.rows(), norm.channels, columns, gradients.dscale);
  context_.Launch(
      norm.rows() * norm.channels,
      BatchNormBackwardKernel{columns, static_cast<float>(norm.rows()), gradients.dscale.as(),
                              gradients.dshift.as(), gradients.dx, gradients.daddend});
}

void OwnKernels::SumStatistics(const Normalization& norm, DevicePtr means, DevicePtr variances) {
  context_.Launch(norm.channels,
                  StatisticsKernel{norm.epsilon, norm.mean_weight(), norm.variance_weight(),
                                   norm.mean.as(), norm.variance.as(), means.as(), variances.as()});
}

void OwnKernels::LayerNorm(const Normalization& norm, DevicePtr y) {
  context_.Launch(norm.rows(), LayerNormKernel{RowsOf(norm, {}), y.as()});
}

void OwnKernels::LayerNormBackward(const Normalization& norm,
                                   const NormalizationGradients& gradients) {
  context_.Launch(norm.rows(), LayerNormKernel{RowsOf(norm, gradients.dy), gradients.dx.as()});
  SumColumns(norm.rows(), norm.channels, RowsOf(norm, gradients.dy), gradients.dscale);
  SumRows(norm.rows(), norm.channels, gradients.dy, gradients.dshift);
}

void OwnKernels::Dropout(const SampleNoise& noise, float rate, DevicePtr x, DevicePtr y) {
  context_.Launch(noise.samples * noise.width, NoiseKernel{noise.width, noise.keys.as<uint64_t>(),
                                                           noise.salt, rate, x.as(), y.as()});
}

void OwnKernels::RandomNormal(const SampleNoise& noise, DevicePtr y) { Dropout(noise, 0, {}, y); }

void OwnKernels::Gather(const Lookup& lookup, DevicePtr table, DevicePtr y) {
  context_.Launch(lookup.count * lookup.width,
                  GatherKernel{lookup.width, lookup.ids.as<int32_t>(), table.as(), y.as()});
}

void OwnKernels::Scatter(const Lookup& lookup, DevicePtr dy, DevicePtr dtable) {
  Fill(lookup.table_rows * lookup.width, 0, dtable);
  context_.Launch(
      ScatterKernel::kBuckets * lookup.width,
      ScatterKernel{lookup.count, lookup.width, lookup.ids.as<int32_t>(), dy.as(), dtable.as()});
}

void OwnKernels::Multiply(int64_t count, DevicePtr a, DevicePtr b, DevicePtr product) {
  context_.Launch(count, MultiplyKernel{a.as(), b.as(), product.as()});
}

void OwnKernels::Softmax(int64_t rows, int64_t width, DevicePtr x, DevicePtr y) {
  context_.Launch(rows, SoftmaxKernel{width, x.as(), nullptr, y.as()});
}

void OwnKernels::SoftmaxBackward(int64_t rows, int64_t width, DevicePtr y, DevicePtr dy,
                                 DevicePtr dx) {
  context_.Launch(rows, SoftmaxKernel{width, y.as(), dy.as(), dx.as()});
}

void OwnKernels::Stretch(const StretchSpec& spec, DevicePtr x, DevicePtr y) {
  context_.Launch(spec.outer * spec.new_length() * spec.inner, StretchKernel{spec, x.as(), y.as()});
}

void OwnKernels::StretchBackward(const StretchSpec& spec, DevicePtr dy, DevicePtr dx) {
  context_.Launch(spec.outer * spec.length * spec.inner,
                  StretchBackwardKernel{spec, dy.as(), dx.as()});
}

void OwnKernels::ByLength(const Ragged& spec, DevicePtr within, DevicePtr beyond, DevicePtr to) {
  context_.Launch(spec.samples * spec.steps * spec.width,
                  ByLengthKernel{spec.steps, spec.width, spec.first_step,
                                 spec.lengths.as<int32_t>(), within.as(), beyond.as(), to.as()});
}

void OwnKernels::LastStep(const Ragged& spec, DevicePtr x, DevicePtr y) {
  context_.Launch(
      spec.samples * spec.width,
      LastStepKernel{spec.steps, spec.width, false, spec.lengths.as<int32_t>(), x.as(), y.as()});
}

void OwnKernels::LastStepBackward(const Ragged& spec, DevicePtr dy, DevicePtr dx) {
  context_.Launch(
      spec.samples * spec.steps * spec.width,
      LastStepKernel{spec.steps, spec.width, true, spec.lengths.as<int32_t>(), dy.as(), dx.as()});
}

void OwnKernels::Cell(const CellStep& step) { CellBackward(step, {}, {}); }

void OwnKernels::CellBackward(const CellStep& step, DevicePtr dh, DevicePtr carry) {
  context_.Launch(
      step.rows * step.hidden,
      CellKernel{step.kind == CellStep::kLstm, step.activation, step.hidden, step.gates.as(),
                 step.state_gates.as(), step.state_bias.as(), step.h_before.as(),
                 step.c_before.as(), step.h.as(), step.c.as(), dh.as(), carry.as()});
}

void OwnKernels::SumScores(const Score& score, DevicePtr sum, DevicePtr gradient) {
  const float scale = 1 / static_cast<float>(score.terms_per_sample);
  if (score.kind != Score::kCrossEntropy && score.kind != Score::kTopK) {
    SumColumns(score.rows * score.width, 1,
               ScoreTerm{score.kind, scale, score.prediction.as(), score.target.as(),
                         score.weights.as(), gradient.as()},
               sum, scale);
    return;
  }
  float* scores = memory_.Workspace(score.rows).as();
  context_.Launch(score.rows, ClassScoreKernel{score.kind, score.width, score.k, scale,
                                               score.prediction.as(), score.target.as<int32_t>(),
                                               score.weights.as(), gradient.as(), scores});
  SumColumns(score.rows, 1, StoredTerm{1, DevicePtr(scores)}, sum, scale);
}

}  // namespace lockstep::cuda
