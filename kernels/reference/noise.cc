#include "base/bytes.h"
#include "base/random.h"
#include "kernels/reference/reference.h"

namespace lockstep {
namespace {

Random OfSample(const SampleNoise& noise, int64_t sample) {
  return Random(LoadUnaligned<uint64_t>((noise.keys + 2 * sample).as<char>())).For(noise.salt);
}

}  // namespace

void ReferenceKernels::Dropout(const SampleNoise& noise, float rate, DevicePtr x, DevicePtr y) {
  const float scale = 1 / (1 - rate);
  for (int64_t sample = 0; sample < noise.samples; ++sample) {
    const Random random = OfSample(noise, sample);
    RandomBlock block{};
    for (int64_t j = 0; j < noise.width; ++j) {
      if (j % 4 == 0) block = random.Block(j / 4);
      const int64_t at = sample * noise.width + j;
      y.as()[at] = x.as()[at] * (UnitFloat(block[j % 4]) < rate ? 0 : scale);
    }
  }
}

void ReferenceKernels::RandomNormal(const SampleNoise& noise, DevicePtr y) {
  for (int64_t sample = 0; sample < noise.samples; ++sample) {
    const Random random = OfSample(noise, sample);
    for (int64_t j = 0; j < noise.width; ++j) y.as()[sample * noise.width + j] = random.Normal(j);
  }
}

}  // namespace lockstep
