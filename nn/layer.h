#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "kernels/kernels.h"

namespace lockstep {

// What a layer works on in one pass over `batch` samples.
struct Pass {
  Kernels* kernels = nullptr;
  int64_t batch = 0;
  bool training = false;
  DevicePtr keys;             // See SampleNoise.
  int64_t output_values = 0;  // Of the first output, for all samples.

  std::vector<DevicePtr> inputs;
  std::vector<DevicePtr> outputs;
  std::vector<DevicePtr> tensors;
  DevicePtr state;  // The layer's own; it lasts from Forward to Backward.

  // An input's is null if nobody needs it. An output's is null if it is all zeros, which cannot be
  // for the only output.
  std::vector<DevicePtr> input_gradients;
  std::vector<DevicePtr> output_gradients;
  // What the servers get for each tensor, summed over the samples: a weight's gradient, a statistic
  // or a metric.
  std::vector<DevicePtr> tensor_sums;
  bool is_frozen = false;  // All of its tensors are, so it may leave those sums out.
};

// One operation of a graph. It holds sizes and no memory, so one layer serves any number of
// devices. Backward overwrites every input gradient and tensor sum that is not null.
class Layer {
 public:
  enum Role : uint8_t { kOther, kRelu, kSumOfTwo, kMaxPool };           // For nn/fusion.h.
  enum Precision : uint8_t { kFloatsOnly, kEither, kPrefersBfloat16 };  // For nn/precision.h.

  struct Traits {
    int64_t state_values = 0;
    int64_t state_values_per_sample = 0;
    double flops_per_sample = 0;  // Of the forward pass, in products and sums.
    bool works_in_place = false;  // The first output may be the first input, and its gradient too.
    bool backward_reads_output = false;
    bool couples_samples = false;       // A sample's result depends on the others in its slice.
    int index_input = -1;               // The input that holds int32 indices, if there is one.
    size_t backward_inputs = SIZE_MAX;  // Backward reads only the first so many.
    bool can_redo = false;
    Role role = kOther;
    Precision precision = kFloatsOnly;
  };

  virtual ~Layer() = default;

  virtual Traits traits() const = 0;
  virtual void Forward(const Pass& pass) const = 0;
  virtual void Backward(const Pass& pass) const = 0;

  // If it `can_redo`: writes its only output again between the two passes, cheaply and bit for bit.
  virtual void Redo(const Pass& /*pass*/) const {}
  // A layer that does this one's work and then the next one's, or null. The other term of a sum
  // becomes its last input.
  virtual std::shared_ptr<const Layer> FollowedBy(Role /*next*/) const { return nullptr; }
  // If it is a convolution, with its weights and perhaps a bias: that of one sample.
  virtual std::optional<ConvSpec> AsConv() const { return std::nullopt; }
  // A layer for inference that does a convolution's work and then this one's, or null. It has the
  // convolution's tensors first.
  virtual std::shared_ptr<const Layer> After(const ConvSpec& /*conv*/, bool /*has_bias*/) const {
    return nullptr;
  }
};

}  // namespace lockstep
