#pragma once

#include "kernels/cpu/cpu.h"
#include "kernels/cpu/onednn.h"
#include "kernels/reference/reference.h"

namespace lockstep {

// The kernels that compute, on oneDNN and Highway. Those that only move or draw values are the
// reference's own.
class CpuKernels : public ReferenceKernels {
 public:
  void Add(int64_t count, DevicePtr a, DevicePtr b, DevicePtr sum) override;
  void Round(int64_t count, DevicePtr from, DevicePtr to) override;
  void SumRows(int64_t rows, int64_t width, DevicePtr from, DevicePtr sums) override;
  void Conv(const ConvSpec& spec, DevicePtr x, DevicePtr weights, DevicePtr bias,
            DevicePtr y) override;
  void ConvBackwardData(const ConvSpec& spec, DevicePtr dy, DevicePtr weights,
                        DevicePtr dx) override;
  void ConvBackwardWeights(const ConvSpec& spec, DevicePtr x, DevicePtr dy, DevicePtr dweights,
                           DevicePtr dbias) override;
  void NormalizedConv(const ConvSpec& spec, DevicePtr x, DevicePtr weights, DevicePtr bias,
                      const Normalization& norm) override;
  void HoldWeights(bool is_on) override { held_.Hold(is_on); }
  void Pool(const PoolSpec& spec, const PoolArrays& arrays) override;
  void PoolBackward(const PoolSpec& spec, const PoolArrays& forward, DevicePtr dy,
                    DevicePtr dx) override;
  void Activate(Activation kind, int64_t count, DevicePtr x, DevicePtr y) override;
  void ActivateBackward(Activation kind, int64_t count, DevicePtr y, DevicePtr dy,
                        DevicePtr dx) override;
  void Softmax(int64_t rows, int64_t width, DevicePtr x, DevicePtr y) override;
  void BatchNorm(const Normalization& norm, bool training, DevicePtr y) override;
  void BatchNormBackward(const Normalization& norm,
                         const NormalizationGradients& gradients) override;
  void LayerNorm(const Normalization& norm, DevicePtr y) override;
  void LayerNormBackward(const Normalization& norm,
                         const NormalizationGradients& gradients) override;
  void Cell(const CellStep& step) override;
  void CellBackward(const CellStep& step, DevicePtr dh, DevicePtr carry) override;
  void SumScores(const Score& score, DevicePtr sum, DevicePtr gradient) override;

  const absl::Status& status() const { return onednn_.status(); }

 private:
  const bool lacks_bfloat16_ = CpuBfloat16() == Bfloat16Support::kNone;
  HeldWeights held_;
  OneDnn onednn_{held_};
  Scratch scratch_;
};

}  // namespace lockstep
