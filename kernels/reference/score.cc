#include <algorithm>
#include <span>

#include "kernels/reference/activation.h"
#include "kernels/reference/reference.h"

namespace lockstep {
namespace {

double CrossEntropy(std::span<const float> logits, int64_t label, double scale,
                    DevicePtr gradient) {
  const double largest = *std::ranges::max_element(logits);
  double total = 0;
  for (const float logit : logits) total += std::exp(logit - largest);
  for (int64_t j = 0; gradient && j < std::ssize(logits); ++j) {
    gradient.as()[j] =
        static_cast<float>(scale * (std::exp(logits[j] - largest) / total - (j == label ? 1 : 0)));
  }
  return std::log(total) + largest - logits[label];
}

bool IsInTopK(std::span<const float> logits, int64_t label, int64_t k) {
  int64_t ahead = 0;
  for (int64_t j = 0; j < std::ssize(logits); ++j) {
    ahead += logits[j] > logits[label] || (logits[j] == logits[label] && j < label) ? 1 : 0;
  }
  return ahead < k;
}

// A term and its derivative.
std::pair<double, double> Term(Score::Kind kind, double prediction, double target) {
  const double error = prediction - target;
  switch (kind) {
    case Score::kBinaryCrossEntropy:
      return {std::max(prediction, 0.0) - prediction * target +
                  std::log1p(std::exp(-std::abs(prediction))),
              Sigmoid(prediction) - target};
    case Score::kBinaryAccuracy:
      return {(prediction > 0) == (target > 0.5) ? 1 : 0, 0};
    case Score::kSquaredError:
      return {error * error, 2 * error};
    default:
      return {std::abs(error), error == 0 ? 0 : std::copysign(1.0, error)};
  }
}

}  // namespace

void ReferenceKernels::SumScores(const Score& score, DevicePtr sum, DevicePtr gradient) {
  const double scale = 1 / static_cast<double>(score.terms_per_sample);
  double total = 0;
  const auto weight_of = [&](int64_t term) {
    return score.weights ? score.weights.as()[term] : 1.0;
  };
  for (int64_t row = 0; row < score.rows; ++row) {
    const int64_t first = row * score.width;
    const std::span<const float> values(score.prediction.as() + first, score.width);
    if (score.kind == Score::kCrossEntropy) {
      total += weight_of(row) * CrossEntropy(values, score.target.as<int32_t>()[row],
                                             scale * weight_of(row), gradient + first);
    } else if (score.kind == Score::kTopK) {
      total += IsInTopK(values, score.target.as<int32_t>()[row], score.k) ? weight_of(row) : 0;
    } else {
      for (int64_t at = first; at < first + score.width; ++at) {
        const double weight = weight_of(at);
        const auto [term, slope] =
            weight == 0 ? std::pair(0.0, 0.0)
                        : Term(score.kind, values[at - first], score.target.as()[at]);
        total += weight * term;
        if (gradient) gradient.as()[at] = static_cast<float>(scale * weight * slope);
      }
    }
  }
  *sum.as() = static_cast<float>(scale * total);
}

}  // namespace lockstep
