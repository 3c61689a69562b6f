#pragma once

#include <cstdint>

#include "kernels/specs.h"

namespace lockstep {

// The operations that layers are made of. specs.h gives shapes and layouts.
//
// Every kernel overwrites its outputs; none accumulates. Outputs may not overlap inputs unless that
// is stated. For the same arguments and thread count a kernel gives the same bits every time.
//
// The activations of a call, and their gradients, may be bfloat16 in Add, SumRows, the
// convolutions, pooling, ReLU and BatchNorm: all of them, or none. A convolution then rounds its
// weights. Those, the statistics and all sums stay floats.
class Kernels {
 public:
  virtual ~Kernels() = default;

  virtual void Fill(int64_t count, float value, DevicePtr to) = 0;
  // A `from_stride` of 0 repeats one row.
  virtual void CopyRows(int64_t rows, int64_t width, DevicePtr from, int64_t from_stride,
                        DevicePtr to, int64_t to_stride) = 0;
  // [outer, a, b, inner] to [outer, b, a, inner].
  virtual void Transpose(int64_t outer, int64_t a, int64_t b, int64_t inner, DevicePtr from,
                         DevicePtr to) = 0;
  // These three may work in place.
  virtual void Add(int64_t count, DevicePtr a, DevicePtr b, DevicePtr sum) = 0;
  virtual void Multiply(int64_t count, DevicePtr a, DevicePtr b, DevicePtr product) = 0;
  virtual void Scale(int64_t count, float factor, DevicePtr from, DevicePtr to) = 0;
  // Rounds to bfloat16. Each array may be of that type or of floats, and they may be the same.
  virtual void Round(int64_t count, DevicePtr from, DevicePtr to) = 0;
  // Turns bytes, four in each value of `bytes`, into floats of the same layout. Every back end
  // subtracts and then divides in float, so all give the same bits.
  virtual void NormalizeBytes(const ByteScaling& scaling, DevicePtr bytes, DevicePtr to) = 0;
  // [rows, width] to [width].
  virtual void SumRows(int64_t rows, int64_t width, DevicePtr from, DevicePtr sums) = 0;

  // `bias` and `dbias` may be null.
  virtual void Conv(const ConvSpec& spec, DevicePtr x, DevicePtr weights, DevicePtr bias,
                    DevicePtr y) = 0;
  virtual void ConvBackwardData(const ConvSpec& spec, DevicePtr dy, DevicePtr weights,
                                DevicePtr dx) = 0;
  virtual void ConvBackwardWeights(const ConvSpec& spec, DevicePtr x, DevicePtr dy,
                                   DevicePtr dweights, DevicePtr dbias) = 0;

  // A convolution and then, for inference, a BatchNorm in place: the result is `norm.x`.
  virtual void NormalizedConv(const ConvSpec& spec, DevicePtr x, DevicePtr weights, DevicePtr bias,
                              const Normalization& norm) {
    Conv(spec, x, weights, bias, norm.x);
    BatchNorm(norm, /*training=*/false, norm.x);
  }
  // While this is on, weights that a convolution has read do not change. So a back end may keep
  // them in an order of its own.
  virtual void HoldWeights(bool /*is_on*/) {}

  virtual void Pool(const PoolSpec& spec, const PoolArrays& arrays) = 0;
  virtual void PoolBackward(const PoolSpec& spec, const PoolArrays& forward, DevicePtr dy,
                            DevicePtr dx) = 0;

  // Both may work in place. If SlopeNeedsInput, the backward pass gets x in place of `y`.
  virtual void Activate(Activation kind, int64_t count, DevicePtr x, DevicePtr y) = 0;
  virtual void ActivateBackward(Activation kind, int64_t count, DevicePtr y, DevicePtr dy,
                                DevicePtr dx) = 0;

  virtual void Softmax(int64_t rows, int64_t width, DevicePtr x, DevicePtr y) = 0;
  virtual void SoftmaxBackward(int64_t rows, int64_t width, DevicePtr y, DevicePtr dy,
                               DevicePtr dx) = 0;

  virtual void Stretch(const StretchSpec& spec, DevicePtr x, DevicePtr y) = 0;
  virtual void StretchBackward(const StretchSpec& spec, DevicePtr dy, DevicePtr dx) = 0;

  // Takes a sample's steps from `within`, and those past its end from `beyond`. Either may be null
  // for zeros, or be `to`.
  virtual void ByLength(const Ragged& spec, DevicePtr within, DevicePtr beyond, DevicePtr to) = 0;
  // To [samples, width]. A sample without steps gives zeros.
  virtual void LastStep(const Ragged& spec, DevicePtr x, DevicePtr y) = 0;
  virtual void LastStepBackward(const Ragged& spec, DevicePtr dy, DevicePtr dx) = 0;

  // Inference reads the mean and the variance. Training keeps the batch's there, in a form of the
  // back end's own, for the next two to read.
  virtual void BatchNorm(const Normalization& norm, bool training, DevicePtr y) = 0;
  virtual void BatchNormBackward(const Normalization& norm,
                                 const NormalizationGradients& gradients) = 0;
  // Writes the batch's mean times `mean_weight`, and its variance times `variance_weight`.
  virtual void SumStatistics(const Normalization& norm, DevicePtr means, DevicePtr variances) = 0;
  virtual void LayerNorm(const Normalization& norm, DevicePtr y) = 0;
  virtual void LayerNormBackward(const Normalization& norm,
                                 const NormalizationGradients& gradients) = 0;

  // Zeroes value j where Uniform(j) < rate and scales the rest. It is its own backward pass, and
  // may work in place.
  virtual void Dropout(const SampleNoise& noise, float rate, DevicePtr x, DevicePtr y) = 0;
  virtual void RandomNormal(const SampleNoise& noise, DevicePtr y) = 0;

  virtual void Gather(const Lookup& lookup, DevicePtr table, DevicePtr y) = 0;
  // Rows with the same id are added in their order. Other rows of `dtable` become 0.
  virtual void Scatter(const Lookup& lookup, DevicePtr dy, DevicePtr dtable) = 0;

  virtual void Cell(const CellStep& step) = 0;
  // For an LSTM, `carry` comes in as the gradient of c and leaves as that of c_before. For a GRU it
  // leaves as the part of h_before's gradient that bypasses the product.
  virtual void CellBackward(const CellStep& step, DevicePtr dh, DevicePtr carry) = 0;

  // Unless a back end has better, these go step by step on the kernels above. In `gradients`, an
  // output's may be null for zeros, and an input's if nobody needs it.
  virtual void Sequence(const SequenceSpec& spec, const SequenceArrays& arrays);
  virtual void SequenceBackward(const SequenceSpec& spec, const SequenceArrays& arrays,
                                const SequenceArrays& gradients);

  // Writes one value to `sum`. For a loss, `gradient` may ask for that of the prediction.
  virtual void SumScores(const Score& score, DevicePtr sum, DevicePtr gradient) = 0;

  void Copy(int64_t count, DevicePtr from, DevicePtr to) {
    if (from == to) return;
    to.is_bfloat16() ? Round(count, from, to) : CopyRows(1, count, from, count, to, count);
  }
};

// A sequence's state holds this many values, and kStepwisePadding more to align its arrays.
int64_t StepwiseStateValues(const SequenceSpec& spec);
inline constexpr int64_t kStepwisePadding = 10 * kArrayAlignValues;

}  // namespace lockstep
