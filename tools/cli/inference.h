#pragma once

#include <memory>
#include <span>

#include "absl/functional/function_ref.h"
#include "base/safetensors.h"
#include "engine/engine.h"
#include "engine/problem.h"
#include "job/command_line.h"

namespace lockstep {

// Runs a trained model over a data set in this process, with no servers. Whatever the flags leave
// open comes from the description in the weights' file.
class Inference {
 public:
  // The job of the flags, with the weights that `line` names: a run's folder, or a file.
  static absl::StatusOr<proto::Job> JobOf(const CommandLine& line);
  // Without `scores` the data needs no labels.
  static absl::StatusOr<std::unique_ptr<Inference>> Make(proto::Job job, const std::string& path,
                                                         bool scores);

  const Problem& problem() const { return problem_; }
  int64_t size() const { return problem_.val.size(); }
  const Shape& ShapeOf(size_t output) const;  // For one sample.
  // The name of a class, or else its number.
  std::string ClassName(int64_t label) const;
  // Whether the training data named its classes, and had no such one.
  bool LacksName(int64_t label) const;
  // How many classes the loss tells apart by this output, if that has one row for a sample; else 0.
  int64_t ClassesOf(size_t output) const;

  // Call one of these, once. Both return each metric's sum over the samples. `take` gets each
  // sample's values of `output`.
  absl::StatusOr<std::vector<double>> Run();
  using Taker = absl::FunctionRef<absl::Status(int64_t sample, std::span<const float> values)>;
  absl::StatusOr<std::vector<double>> Run(size_t output, Taker take);

 private:
  absl::Status Open(proto::Job& job, const std::string& path, bool scores);
  absl::Status Upload();
  absl::Status StartReading(uint64_t seed);
  absl::StatusOr<Executor::Batch> NextBatch();

  Problem problem_;
  std::vector<std::string> classes_;
  std::optional<std::pair<double, double>> label_scaling_;  // Its mean and deviation.
  Layout layout_;
  StoredTensors weights_;
  std::unique_ptr<Device> device_;
  int64_t batch_size_ = 0;
  Engine engine_;
  Executor::Listener nobody_;
};

// The likeliest class of a row of logits. A single logit stands for the classes 0 and 1.
struct Choice {
  static Choice Of(std::span<const float> logits);

  int64_t label = 0;
  double probability = 0;
};

}  // namespace lockstep
