#pragma once

#include <glog/logging.h>

#include <span>

#include "nn/layer.h"

namespace lockstep {

// A convolution and its BatchNorm, for inference. Tensors: weights, perhaps a bias, mean, variance,
// shift, and perhaps scale. A second input is added to the result.
class NormalizedConvLayer : public Layer {
 public:
  // Both are of one sample.
  NormalizedConvLayer(const ConvSpec& conv, bool has_bias, const Normalization& norm)
      : conv_(conv), has_bias_(has_bias), norm_(norm) {}

  Traits traits() const override {
    return {.state_values = norm_.channels, .flops_per_sample = conv_.flops()};
  }

  void Forward(const Pass& pass) const override {
    const std::span own = std::span(pass.tensors).subspan(has_bias_ ? 2 : 1);
    const bool has_scale = own.size() > 3;
    if (!has_scale) pass.kernels->Fill(norm_.channels, 1, pass.state);
    ConvSpec conv = conv_;
    conv.batch *= pass.batch;
    Normalization norm = norm_;
    norm.batch = pass.batch;
    norm.x = pass.outputs[0];
    norm.mean = own[0];
    norm.variance = own[1];
    norm.shift = own[2];
    norm.scale = has_scale ? own[3] : pass.state;
    if (pass.inputs.size() > 1) norm.addend = pass.inputs[1];
    pass.kernels->NormalizedConv(conv, pass.inputs[0], pass.tensors[0],
                                 has_bias_ ? pass.tensors[1] : DevicePtr(), norm);
  }

  void Backward(const Pass& /*pass*/) const override { LOG(FATAL) << "it is only for inference"; }

 private:
  const ConvSpec conv_;
  const bool has_bias_;
  const Normalization norm_;
};

}  // namespace lockstep
