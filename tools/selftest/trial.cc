#include "tools/selftest/trial.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "absl/strings/match.h"
#include "base/clock.h"
#include "base/random.h"
#include "kernels/reference/reference.h"
#include "nn/build.h"
#include "nn/executor.h"
#include "protocol/starting_weights.h"

namespace lockstep {

absl::StatusOr<Trial> Trial::Of(const std::string& model_text, int64_t batch) {
  Trial trial = {.batch = batch};
  ASSIGN_OR_RETURN(const ModelFile file, ParseModel(model_text, "trial", {}));
  BuildOptions options = {.invent_missing = true};
  if (absl::StrContains(model_text, "'frozen'")) options.frozen = {"frozen"};
  ASSIGN_OR_RETURN(trial.graph, BuildGraph(file, options));
  ASSIGN_OR_RETURN(trial.layout, Layout::Make(trial.graph.tensors));
  for (int block = 0; !trial.layout.HoldsRows(block); ++block) {
    std::ranges::copy(StartingBlock(trial.layout, block, 0, {}), std::back_inserter(trial.tensors));
  }
  // Ones and zeros would hide a scale that is swapped or a state that is ignored.
  for (int i = 0; i < trial.graph.tensors.size(); ++i) {
    const Range range = trial.layout.TensorRange(i);
    const proto::TensorSpec& tensor = trial.graph.tensors[i];
    if (tensor.has_uniform_bound() || tensor.has_normal_deviation()) continue;
    for (int64_t at = range.begin; at < range.end; ++at)
      trial.tensors[at] += Random(1).Uniform(at) - 0.5F;
  }
  for (const GraphInput& input : trial.graph.inputs) {
    const Random random = Random().For(input.name);
    std::vector<float>& values =
        trial.inputs.emplace_back(batch * trial.graph.values[input.value].size());
    for (size_t i = 0; i < values.size(); ++i) {
      values[i] =
          input.index_limit > 0
              ? std::bit_cast<float>(static_cast<int32_t>(random.Bits(i) % input.index_limit))
          : input.weigh ? std::max(0.0F, 1.5F * random.Uniform(i) - 0.5F)
                        : random.Normal(i);
    }
  }
  std::vector<float>& keys = trial.inputs.emplace_back(2 * batch);
  for (size_t i = 0; i < keys.size(); ++i) keys[i] = Random(2).Uniform(i);
  return trial;
}

void Trial::AllowTf32() {
  const auto shorten = [](std::vector<float>& values) {
    for (float& value : values)
      value = std::bit_cast<float>(std::bit_cast<uint32_t>(value) & ~0x1FFFU);
  };
  shorten(tensors);
  for (size_t i = 0; i < graph.inputs.size(); ++i) {
    if (graph.inputs[i].index_limit == 0) shorten(inputs[i]);
  }
  tolerance = 1e-2F;
}

void Trial::UseBfloat16() {
  const auto coarsen = [](std::span<float> values, float steps) {
    for (float& value : values) value = std::round(value * steps) / steps;
  };
  for (int i = 0; i < graph.tensors.size(); ++i) {
    const Range range = layout.TensorRange(i);
    if (graph.tensors[i].name().starts_with("x."))
      coarsen(std::span(tensors).subspan(range.begin, range.size()), 16);
  }
  for (size_t i = 0; i < graph.inputs.size(); ++i) {
    if (graph.inputs[i].index_limit == 0) coarsen(inputs[i], 2);
  }
  is_bfloat16 = true;
  tolerance = 3e-2F;
}

absl::StatusOr<std::vector<float>> Trial::Run(Device& device, bool training, int repeats,
                                              absl::Duration* time) const {
  Executor::Options options = {
      .max_batch = batch, .training = training, .is_plain = is_plain, .is_bfloat16 = is_bfloat16};
  for (int i = 0; i < graph.tensors.size(); ++i)
    options.tensor_ranges.push_back(layout.TensorRange(i));
  ASSIGN_OR_RETURN(const std::unique_ptr<Executor> executor,
                   Executor::Make(graph, device, options));
  ASSIGN_OR_RETURN(const DeviceBuffer on_device, device.Allocate(std::ssize(tensors)));
  ASSIGN_OR_RETURN(const DeviceBuffer sums, device.Allocate(layout.total_values()));
  std::vector<DeviceBuffer> buffers;
  for (const std::vector<float>& values : inputs) {
    ASSIGN_OR_RETURN(buffers.emplace_back(), device.Allocate(std::ssize(values)));
  }
  Executor::Batch samples = {.size = batch, .keys = buffers.back().ptr};
  for (size_t i = 0; i < inputs.size(); ++i) {
    device.Upload(inputs[i], buffers[i].ptr);
    if (i < graph.inputs.size()) samples.inputs.push_back(buffers[i].ptr);
  }
  device.Upload(tensors, on_device.ptr);
  device.Await(Stream::kCompute, device.Record(Stream::kCopy));
  Executor::Listener nobody;
  absl::Time start;
  for (int pass = 0; pass <= repeats + (last_batch > 0 ? 1 : 0); ++pass) {
    if (pass > repeats) samples.size = last_batch;
    if (pass == 1) {
      RETURN_IF_ERROR(device.Synchronize(device.Record(Stream::kCompute)));
      start = MonotonicNow();
    }
    RETURN_IF_ERROR(training ? executor->Train(samples, on_device.ptr, sums.ptr, nobody)
                             : executor->Evaluate(samples, on_device.ptr, sums.ptr, nobody));
  }
  std::vector<float> result(layout.total_values());
  device.Await(Stream::kCopy, device.Record(Stream::kCompute));
  device.Download(sums.ptr, result);
  RETURN_IF_ERROR(device.Synchronize(device.Record(Stream::kCopy)));
  if (time != nullptr) *time = MonotonicNow() - start;
  return result;
}

absl::Status Trial::Compare(const std::vector<float>& expected,
                            const std::vector<float>& found) const {
  constexpr float kAbsolute = 2e-6F;
  for (int i = 0; i < graph.tensors.size() && !graph.tensors[i].is_frozen(); ++i) {
    const Range range = layout.TensorRange(i);
    float largest = 0;
    for (int64_t at = range.begin; at < range.end; ++at)
      largest = std::max(largest, std::abs(expected[at]));
    for (int64_t at = range.begin; at < range.end; ++at) {
      if (std::abs(found[at] - expected[at]) <= kAbsolute + tolerance * largest) continue;
      return Failure(graph.tensors[i].name(), "[", at - range.begin, "]: expected ", expected[at],
                     ", found ", found[at]);
    }
  }
  return absl::OkStatus();
}

absl::Status CheckAgainst(Device& oracle, Trial trial, Device& device) {
  const auto check = [&](std::string_view when, bool training) -> absl::Status {
    trial.is_plain = !trial.is_bfloat16;
    ASSIGN_OR_RETURN(const std::vector<float> expected, trial.Run(oracle, training, /*repeats=*/0));
    trial.is_plain = false;
    ASSIGN_OR_RETURN(const std::vector<float> found, trial.Run(device, training));
    return InContext(when, trial.Compare(expected, found));
  };
  RETURN_IF_ERROR(check("in training", true));
  RETURN_IF_ERROR(check("in evaluation", false));
  // A BatchNorm of one or two samples has a gradient that is all rounding.
  if (trial.batch < 8) return absl::OkStatus();
  trial.last_batch = trial.batch / 3 + 1;
  return check("on a short batch after a full one", true);
}

absl::Status CheckAgainstReference(const Trial& trial, Device& device) {
  ReferenceDevice reference;
  return CheckAgainst(reference, trial, device);
}

}  // namespace lockstep
