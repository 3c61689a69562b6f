#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/status.h"
#include "nn/graph.h"

namespace lockstep {

// Puts a graph together, one layer of the model file at a time. Values and tensors are referred to
// by their indices.
class GraphBuilder {
 public:
  static constexpr int64_t kMaxValues = int64_t{1} << 31;  // In one sample's array, or one tensor.
  static constexpr int64_t kMaxNodes = 200'000;

  // Tensors whose names begin with one of these are frozen.
  explicit GraphBuilder(std::vector<std::string> frozen) : frozen_(std::move(frozen)) {}

  // The nodes and tensors that follow belong to this layer of the file.
  void StartLayer(std::string name, std::string type, int line);
  const std::string& layer_name() const { return current_.name; }

  // Around each step of a user's cell, of which `step` have come before. What is published in
  // between is forgotten again, and the tensors are those of the first step.
  void BeginStep(int64_t step);
  void EndStep();
  std::optional<int64_t> step() const { return step_; }

  int AddInput(const std::string& name, Shape shape);
  // A value with the weight of each of `target`'s, which must be an input.
  absl::StatusOr<int> AddWeights(int target, std::function<float(double)> weigh, bool of_loss);
  // An optional input that the data lacks.
  void AddAbsentInput(const std::string& name) { absent_.insert(name); }
  bool IsAbsent(const std::string& name) const { return absent_.contains(name); }

  // Lets later layers find `value` as the current layer's name, followed by `ending`.
  absl::Status Publish(int value, std::string_view ending = "");
  absl::StatusOr<int> Find(const std::string& name) const;
  bool Has(const std::string& name) const { return names_.contains(name); }

  // A copy, since adding a node moves the values.
  Value value(int id) const { return graph_.values[id]; }

  // The tensor's name is the current layer's, a dot, and `ending`.
  absl::StatusOr<int> AddTensor(std::string_view ending, const Shape& shape,
                                proto::TensorSpec spec);
  absl::StatusOr<int> AddUniformWeight(std::string_view ending, const Shape& shape, int64_t fan_in);
  absl::StatusOr<int> AddMetric(proto::TensorSpec spec);

  // Both return the new values.
  absl::StatusOr<std::vector<int>> AddNode(std::shared_ptr<const Layer> layer,
                                           std::vector<int> inputs, std::vector<int> tensors,
                                           std::vector<Value> outputs);
  absl::StatusOr<int> AddNodeWithOutput(std::shared_ptr<const Layer> layer, std::vector<int> inputs,
                                        std::vector<int> tensors, Shape shape,
                                        int channel_axis = kRowMajor);

  // Says that `value`, which must be an input, holds whole numbers below `limit`, or `ignored`.
  absl::Status UseAsIndices(int value, int64_t limit, std::string meaning,
                            std::optional<double> ignored = std::nullopt);

  const Graph& graph() const { return graph_; }
  Graph Take() && { return std::move(graph_); }

 private:
  const std::vector<std::string> frozen_;
  Graph graph_;
  std::optional<int64_t> step_;
  std::vector<std::string> names_of_step_;
  Node current_;
  std::map<std::string, int> names_;
  std::set<std::string> absent_;
  std::map<std::string, int> tensor_ids_;
};

// An error unless `value` lies between the two limits.
absl::Status CheckRange(std::string_view what, int64_t value, int64_t lowest,
                        int64_t highest = 1 << 24);

// `axis` of `value`, counted from 0. A negative one counts from the end.
absl::StatusOr<int> AxisOf(const Value& value, int64_t axis);

// Says what `value` should have been.
absl::Status ShapeError(const Value& value, std::string_view expected);

}  // namespace lockstep
