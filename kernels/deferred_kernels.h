#pragma once

#include <functional>

#include "kernels/kernels.h"

namespace lockstep {

// Hands every call, with copies of its arguments, to Defer.
class DeferredKernels : public Kernels {
 public:
  void Fill(int64_t count, float value, DevicePtr to) override {
    Defer([=](Kernels& kernels) { kernels.Fill(count, value, to); });
  }
  void CopyRows(int64_t rows, int64_t width, DevicePtr from, int64_t from_stride, DevicePtr to,
                int64_t to_stride) override {
    Defer(
        [=](Kernels& kernels) { kernels.CopyRows(rows, width, from, from_stride, to, to_stride); });
  }
  void Transpose(int64_t outer, int64_t a, int64_t b, int64_t inner, DevicePtr from,
                 DevicePtr to) override {
    Defer([=](Kernels& kernels) { kernels.Transpose(outer, a, b, inner, from, to); });
  }
  void Add(int64_t count, DevicePtr a, DevicePtr b, DevicePtr sum) override {
    Defer([=](Kernels& kernels) { kernels.Add(count, a, b, sum); });
  }
  void Scale(int64_t count, float factor, DevicePtr from, DevicePtr to) override {
    Defer([=](Kernels& kernels) { kernels.Scale(count, factor, from, to); });
  }
  void Round(int64_t count, DevicePtr from, DevicePtr to) override {
    Defer([=](Kernels& kernels) { kernels.Round(count, from, to); });
  }
  void NormalizeBytes(const ByteScaling& scaling, DevicePtr bytes, DevicePtr to) override {
    Defer([=](Kernels& kernels) { kernels.NormalizeBytes(scaling, bytes, to); });
  }
  void SumRows(int64_t rows, int64_t width, DevicePtr from, DevicePtr sums) override {
    Defer([=](Kernels& kernels) { kernels.SumRows(rows, width, from, sums); });
  }
  void Conv(const ConvSpec& spec, DevicePtr x, DevicePtr weights, DevicePtr bias,
            DevicePtr y) override {
    Defer([=](Kernels& kernels) { kernels.Conv(spec, x, weights, bias, y); });
  }
  void ConvBackwardData(const ConvSpec& spec, DevicePtr dy, DevicePtr weights,
                        DevicePtr dx) override {
    Defer([=](Kernels& kernels) { kernels.ConvBackwardData(spec, dy, weights, dx); });
  }
  void ConvBackwardWeights(const ConvSpec& spec, DevicePtr x, DevicePtr dy, DevicePtr dweights,
                           DevicePtr dbias) override {
    Defer([=](Kernels& kernels) { kernels.ConvBackwardWeights(spec, x, dy, dweights, dbias); });
  }
  void Pool(const PoolSpec& spec, const PoolArrays& arrays) override {
    Defer([=](Kernels& kernels) { kernels.Pool(spec, arrays); });
  }
  void PoolBackward(const PoolSpec& spec, const PoolArrays& forward, DevicePtr dy,
                    DevicePtr dx) override {
    Defer([=](Kernels& kernels) { kernels.PoolBackward(spec, forward, dy, dx); });
  }
  void Activate(Activation kind, int64_t count, DevicePtr x, DevicePtr y) override {
    Defer([=](Kernels& kernels) { kernels.Activate(kind, count, x, y); });
  }
  void ActivateBackward(Activation kind, int64_t count, DevicePtr y, DevicePtr dy,
                        DevicePtr dx) override {
    Defer([=](Kernels& kernels) { kernels.ActivateBackward(kind, count, y, dy, dx); });
  }
  void BatchNorm(const Normalization& norm, bool training, DevicePtr y) override {
    Defer([=](Kernels& kernels) { kernels.BatchNorm(norm, training, y); });
  }
  void BatchNormBackward(const Normalization& norm,
                         const NormalizationGradients& gradients) override {
    Defer([=](Kernels& kernels) { kernels.BatchNormBackward(norm, gradients); });
  }
  void SumStatistics(const Normalization& norm, DevicePtr means, DevicePtr variances) override {
    Defer([=](Kernels& kernels) { kernels.SumStatistics(norm, means, variances); });
  }
  void LayerNorm(const Normalization& norm, DevicePtr y) override {
    Defer([=](Kernels& kernels) { kernels.LayerNorm(norm, y); });
  }
  void LayerNormBackward(const Normalization& norm,
                         const NormalizationGradients& gradients) override {
    Defer([=](Kernels& kernels) { kernels.LayerNormBackward(norm, gradients); });
  }
  void Dropout(const SampleNoise& noise, float rate, DevicePtr x, DevicePtr y) override {
    Defer([=](Kernels& kernels) { kernels.Dropout(noise, rate, x, y); });
  }
  void RandomNormal(const SampleNoise& noise, DevicePtr y) override {
    Defer([=](Kernels& kernels) { kernels.RandomNormal(noise, y); });
  }
  void Gather(const Lookup& lookup, DevicePtr table, DevicePtr y) override {
    Defer([=](Kernels& kernels) { kernels.Gather(lookup, table, y); });
  }
  void Scatter(const Lookup& lookup, DevicePtr dy, DevicePtr dtable) override {
    Defer([=](Kernels& kernels) { kernels.Scatter(lookup, dy, dtable); });
  }
  void Multiply(int64_t count, DevicePtr a, DevicePtr b, DevicePtr product) override {
    Defer([=](Kernels& kernels) { kernels.Multiply(count, a, b, product); });
  }
  void Softmax(int64_t rows, int64_t width, DevicePtr x, DevicePtr y) override {
    Defer([=](Kernels& kernels) { kernels.Softmax(rows, width, x, y); });
  }
  void SoftmaxBackward(int64_t rows, int64_t width, DevicePtr y, DevicePtr dy,
                       DevicePtr dx) override {
    Defer([=](Kernels& kernels) { kernels.SoftmaxBackward(rows, width, y, dy, dx); });
  }
  void Stretch(const StretchSpec& spec, DevicePtr x, DevicePtr y) override {
    Defer([=](Kernels& kernels) { kernels.Stretch(spec, x, y); });
  }
  void StretchBackward(const StretchSpec& spec, DevicePtr dy, DevicePtr dx) override {
    Defer([=](Kernels& kernels) { kernels.StretchBackward(spec, dy, dx); });
  }
  void ByLength(const Ragged& spec, DevicePtr within, DevicePtr beyond, DevicePtr to) override {
    Defer([=](Kernels& kernels) { kernels.ByLength(spec, within, beyond, to); });
  }
  void LastStep(const Ragged& spec, DevicePtr x, DevicePtr y) override {
    Defer([=](Kernels& kernels) { kernels.LastStep(spec, x, y); });
  }
  void LastStepBackward(const Ragged& spec, DevicePtr dy, DevicePtr dx) override {
    Defer([=](Kernels& kernels) { kernels.LastStepBackward(spec, dy, dx); });
  }
  void Cell(const CellStep& step) override {
    Defer([=](Kernels& kernels) { kernels.Cell(step); });
  }
  void CellBackward(const CellStep& step, DevicePtr dh, DevicePtr carry) override {
    Defer([=](Kernels& kernels) { kernels.CellBackward(step, dh, carry); });
  }
  void Sequence(const SequenceSpec& spec, const SequenceArrays& arrays) override {
    Defer([=](Kernels& kernels) { kernels.Sequence(spec, arrays); });
  }
  void SequenceBackward(const SequenceSpec& spec, const SequenceArrays& arrays,
                        const SequenceArrays& gradients) override {
    Defer([=](Kernels& kernels) { kernels.SequenceBackward(spec, arrays, gradients); });
  }
  void SumScores(const Score& score, DevicePtr sum, DevicePtr gradient) override {
    Defer([=](Kernels& kernels) { kernels.SumScores(score, sum, gradient); });
  }

 protected:
  virtual void Defer(std::function<void(Kernels&)> call) = 0;
};

}  // namespace lockstep
