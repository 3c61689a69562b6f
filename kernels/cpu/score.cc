#include "kernels/cpu/cpu_kernels.h"

namespace lockstep {

// Only cross-entropy has enough arithmetic to gain from a kernel of its own.
void CpuKernels::SumScores(const Score& score, DevicePtr sum, DevicePtr gradient) {
  if (score.kind != Score::kCrossEntropy) {
    ReferenceKernels::SumScores(score, sum, gradient);
    return;
  }
  const int64_t count = score.rows * score.width;
  const auto softmax = [&](dnnl::algorithm algorithm, DevicePtr to) {
    const auto make = [&]() -> OneDnn::Recipe {
      const dnnl::memory::desc all = RowMajor({score.rows, score.width});
      return {dnnl::softmax_forward::primitive_desc(onednn_.engine(),
                                                    dnnl::prop_kind::forward_inference, algorithm,
                                                    all, all, 1, onednn_.attributes())};
    };
    onednn_.Run(KeyOf("softmax", algorithm, score.rows, score.width), make,
                {{DNNL_ARG_SRC, score.prediction}, {DNNL_ARG_DST, to}});
  };
  const auto label_at = [&](int64_t row) {
    return row * score.width + score.target.as<int32_t>()[row];
  };
  const auto terms = static_cast<double>(score.terms_per_sample);

  const DevicePtr logarithms = onednn_.Temporary(count);
  softmax(dnnl::algorithm::softmax_log, logarithms);
  double total = 0;
  for (int64_t row = 0; row < score.rows; ++row) total -= logarithms.as()[label_at(row)];
  *sum.as() = static_cast<float>(total / terms);
  if (!gradient) return;
  softmax(dnnl::algorithm::softmax_accurate, gradient);
  for (int64_t row = 0; row < score.rows; ++row) gradient.as()[label_at(row)] -= 1;
  if (score.terms_per_sample > 1) Scale(count, static_cast<float>(1 / terms), gradient, gradient);
}

}  // namespace lockstep
