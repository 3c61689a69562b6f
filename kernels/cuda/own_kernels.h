#pragma once

#include "kernels/cuda/memory.h"
#include "kernels/kernels.h"

namespace lockstep::cuda {

// Every kernel on Lockstep's own CUDA code and cuBLAS, with no call to cuDNN. For the operations
// that cuDNN has, this is what cuDNN is held against, and what runs if cuDNN fails that check.
//
// It has no state of its own, so copies are cheap. Between a BatchNorm's two passes, `variance`
// holds 1 / sqrt(variance + epsilon), as cuDNN has it.
class OwnKernels : public Kernels {
 public:
  // Both must outlive it.
  OwnKernels(Context& context, Memory& memory) : context_(context), memory_(memory) {}

  Context& context() const { return context_; }
  Memory& memory() const { return memory_; }

  void Fill(int64_t count, float value, DevicePtr to) override;
  void CopyRows(int64_t rows, int64_t width, DevicePtr from, int64_t from_stride, DevicePtr to,
                int64_t to_stride) override;
  void Transpose(int64_t outer, int64_t a, int64_t b, int64_t inner, DevicePtr from,
                 DevicePtr to) override;
  void Add(int64_t count, DevicePtr a, DevicePtr b, DevicePtr sum) override;
  void Scale(int64_t count, float factor, DevicePtr from, DevicePtr to) override;
  void Round(int64_t count, DevicePtr from, DevicePtr to) override;
  void NormalizeBytes(const ByteScaling& scaling, DevicePtr bytes, DevicePtr to) override;
  void SumRows(int64_t rows, int64_t width, DevicePtr from, DevicePtr sums) override;
  void Conv(const ConvSpec& spec, DevicePtr x, DevicePtr weights, DevicePtr bias,
            DevicePtr y) override;
  void ConvBackwardData(const ConvSpec& spec, DevicePtr dy, DevicePtr weights,
                        DevicePtr dx) override;
  void ConvBackwardWeights(const ConvSpec& spec, DevicePtr x, DevicePtr dy, DevicePtr dweights,
                           DevicePtr dbias) override;
  void Pool(const PoolSpec& spec, const PoolArrays& arrays) override;
  void PoolBackward(const PoolSpec& spec, const PoolArrays& forward, DevicePtr dy,
                    DevicePtr dx) override;
  void Activate(Activation kind, int64_t count, DevicePtr x, DevicePtr y) override;
  void ActivateBackward(Activation kind, int64_t count, DevicePtr y, DevicePtr dy,
                        DevicePtr dx) override;
  void BatchNorm(const Normalization& norm, bool training, DevicePtr y) override;
  void BatchNormBackward(const Normalization& norm,
                         const NormalizationGradients& gradients) override;
  void SumStatistics(const Normalization& norm, DevicePtr means, DevicePtr variances) override;
  void LayerNorm(const Normalization& norm, DevicePtr y) override;
  void LayerNormBackward(const Normalization& norm,
                         const NormalizationGradients& gradients) override;
  void Dropout(const SampleNoise& noise, float rate, DevicePtr x, DevicePtr y) override;
  void RandomNormal(const SampleNoise& noise, DevicePtr y) override;
  void Gather(const Lookup& lookup, DevicePtr table, DevicePtr y) override;
  void Scatter(const Lookup& lookup, DevicePtr dy, DevicePtr dtable) override;
  void Multiply(int64_t count, DevicePtr a, DevicePtr b, DevicePtr product) override;
  void Softmax(int64_t rows, int64_t width, DevicePtr x, DevicePtr y) override;
  void SoftmaxBackward(int64_t rows, int64_t width, DevicePtr y, DevicePtr dy,
                       DevicePtr dx) override;
  void Stretch(const StretchSpec& spec, DevicePtr x, DevicePtr y) override;
  void StretchBackward(const StretchSpec& spec, DevicePtr dy, DevicePtr dx) override;
  void ByLength(const Ragged& spec, DevicePtr within, DevicePtr beyond, DevicePtr to) override;
  void LastStep(const Ragged& spec, DevicePtr x, DevicePtr y) override;
  void LastStepBackward(const Ragged& spec, DevicePtr dy, DevicePtr dx) override;
  void Cell(const CellStep& step) override;
  void CellBackward(const CellStep& step, DevicePtr dh, DevicePtr carry) override;
  void SumScores(const Score& score, DevicePtr sum, DevicePtr gradient) override;

 protected:
  // A convolution's bias and its gradient. They do nothing if that is null.
  void AddBias(const ConvSpec& spec, DevicePtr bias, DevicePtr y);
  void SumBias(const ConvSpec& spec, DevicePtr dy, DevicePtr dbias);

  Context& context_;
  Memory& memory_;

 private:
  // For a convolution's input, weights and output, or their gradients.
  std::array<DevicePtr, 3> AsFloats(const ConvSpec& spec, std::array<DevicePtr, 3> arrays,
                                    size_t written);
  template <typename Term>
  void SumColumns(int64_t rows, int64_t width, const Term& term, DevicePtr sums, float factor = 1,
                  int pass = 0);
};

}  // namespace lockstep::cuda
