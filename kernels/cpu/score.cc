#include "kernels/cpu/cpu_kernels.h"
#include "kernels/cpu/vector_kernels.h"

namespace lockstep {

namespace {

void RunSoftmax(OneDnn& onednn, dnnl::algorithm algorithm, int64_t rows, int64_t width, DevicePtr x,
                DevicePtr y) {
  const auto make = [&]() -> OneDnn::Recipe {
    const dnnl::memory::desc all = RowMajor({rows, width});
    return {dnnl::softmax_forward::primitive_desc(onednn.engine(),
                                                  dnnl::prop_kind::forward_inference, algorithm,
                                                  all, all, 1, OneDnn::Attributes())};
  };
  onednn.Run(KeyOf("softmax", algorithm, rows, width), make,
             {{DNNL_ARG_SRC, x}, {DNNL_ARG_DST, y}});
}

}  // namespace

void CpuKernels::Softmax(int64_t rows, int64_t width, DevicePtr x, DevicePtr y) {
  if (VectorHasNan(rows * width, x.as())) {
    ReferenceKernels::Softmax(rows, width, x, y);
    return;
  }
  RunSoftmax(onednn_, dnnl::algorithm::softmax_accurate, rows, width, x, y);
}

// Only cross-entropy has enough arithmetic to gain from a kernel of its own.
void CpuKernels::SumScores(const Score& score, DevicePtr sum, DevicePtr gradient) {
  const int64_t count = score.rows * score.width;
  if (score.kind != Score::kCrossEntropy || VectorHasNan(count, score.prediction.as())) {
    ReferenceKernels::SumScores(score, sum, gradient);
    return;
  }
  const auto label_at = [&](int64_t row) {
    return row * score.width + score.target.as<int32_t>()[row];
  };
  const auto terms = static_cast<double>(score.terms_per_sample);

  const DevicePtr logarithms(scratch_.Floats(count));
  RunSoftmax(onednn_, dnnl::algorithm::softmax_log, score.rows, score.width, score.prediction,
             logarithms);
  double total = 0;
  for (int64_t row = 0; row < score.rows; ++row)
    total -= (score.weights ? score.weights.as()[row] : 1.0) * logarithms.as()[label_at(row)];
  *sum.as() = static_cast<float>(total / terms);
  if (!gradient) return;
  RunSoftmax(onednn_, dnnl::algorithm::softmax_accurate, score.rows, score.width, score.prediction,
             gradient);
  for (int64_t row = 0; row < score.rows; ++row) gradient.as()[label_at(row)] -= 1;
  for (int64_t row = 0; score.weights && row < score.rows; ++row) {
    const DevicePtr values = gradient + row * score.width;
    Scale(score.width, score.weights.as()[row], values, values);
  }
  if (score.terms_per_sample > 1) Scale(count, static_cast<float>(1 / terms), gradient, gradient);
}

}  // namespace lockstep
