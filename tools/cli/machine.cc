#include "tools/cli/machine.h"

#include <future>
#include <vector>

#include "base/clock.h"
#include "base/host.h"
#include "base/shape.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tools/cli/machine.cc"
#include <hwy/foreach_target.h>  // It must come before highway.h.
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace lockstep::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// Returns the floating-point operations that it has done.
double MultiplyAndAdd(std::vector<float>& values) {
  constexpr int kChains = 12;  // More than a core has in flight, and fewer than its registers.
  constexpr int kRounds = 20'000'000;
  const hn::ScalableTag<float> d;
  std::array<hn::Vec<decltype(d)>, kChains> sums;
  for (int chain = 0; chain < kChains; ++chain) sums[chain] = hn::Set(d, values[chain]);
  const auto factor = hn::Set(d, values[kChains] / 1024);
  for (int round = 0; round < kRounds; ++round) {
#pragma GCC unroll 12
    for (auto& sum : sums) sum = hn::MulAdd(factor, factor, sum);
  }
  for (int chain = 0; chain < kChains; ++chain)
    hn::StoreU(sums[chain], d, &values[chain * hn::Lanes(d)]);
  return 2.0 * kChains * kRounds * static_cast<double>(hn::Lanes(d));
}

// Adds one half to the other. Returns the bytes that it has moved.
double AddHalves(std::vector<float>& values) {
  const hn::ScalableTag<float> d;
  float* first = values.data();
  const size_t half = values.size() / 2;
  for (size_t i = 0; i < half; i += hn::Lanes(d))
    hn::StoreU(hn::Add(hn::LoadU(d, first + i), hn::LoadU(d, first + half + i)), d, first + i);
  return 3.0 * sizeof(float) * static_cast<double>(half);
}

}  // namespace lockstep::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep {

HWY_EXPORT(MultiplyAndAdd);
HWY_EXPORT(AddHalves);

Figures MeasureMachine() {
  const int cores = UsableCores();
  std::vector<std::vector<float>> arrays(cores,
                                         std::vector<float>(RoundUp((256 << 20) / cores, 1024), 1));
  const auto best_rate = [&](double (*work)(std::vector<float>&)) {
    double best = 0;
    for (int trial = 0; trial < 5; ++trial) {
      const absl::Time start = MonotonicNow();
      std::vector<std::future<double>> threads;
      for (std::vector<float>& values : arrays)
        threads.push_back(std::async(std::launch::async, work, std::ref(values)));
      double done = 0;
      for (std::future<double>& thread : threads) done += thread.get();
      best = std::max(best, done / absl::ToDoubleNanoseconds(MonotonicNow() - start));
    }
    return best;
  };
  return {{"cores", cores},
          {"gflops", best_rate([](std::vector<float>& values) {
             return HWY_DYNAMIC_DISPATCH(MultiplyAndAdd)(values);
           })},
          {"gigabytes_per_second", best_rate([](std::vector<float>& values) {
             return HWY_DYNAMIC_DISPATCH(AddHalves)(values);
           })}};
}

}  // namespace lockstep
#endif
