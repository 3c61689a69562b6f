// A model with every shape known, ready to run.

#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/shape.h"
#include "nn/layer.h"
#include "proto/tensor.pb.h"

namespace lockstep {

inline constexpr int kRowMajor = -1;

// An array that flows between layers, by the shape of one sample.
struct Value {
  std::string name;
  Shape shape;
  // In memory this axis comes last, as the kernels want channels to; or kRowMajor.
  int channel_axis = kRowMajor;
  bool is_state = false;  // A recurrent layer's h or c.
  bool needs_gradient = false;
  bool is_bfloat16 = false;

  int64_t size() const { return NumValues(shape); }
  int64_t words() const { return is_bfloat16 ? CeilDiv(size(), 2) : size(); }  // Of 4 bytes.
};

struct Node {
  bool is_loss() const { return outputs.empty() && name == "loss"; }

  std::string name;
  std::string type;
  int line = 0;
  std::shared_ptr<const Layer> layer;
  // Indices into the graph's values and tensors.
  std::vector<int> inputs;
  std::vector<int> outputs;
  std::vector<int> tensors;
};

// An array of the data that the model reads.
struct GraphInput {
  std::string name;
  int value = 0;
  // If positive, the values are whole numbers below this, and the device gets them as int32.
  int64_t index_limit = 0;
  std::string index_meaning;      // What the limit counts, such as "classes".
  std::optional<double> ignored;  // An index that may lie past the limit. The device gets 0 then.
  // If set, the device gets the weight that this gives each value, in its place. Weights are from 0
  // to 1.
  std::function<float(double)> weigh;
  bool weighs_loss = false;
};

struct Graph {
  // For each value: how often it is a node's input or the graph's output.
  std::vector<int> CountReaders() const {
    std::vector<int> readers(values.size());
    for (const Node& node : nodes) {
      for (const int id : node.inputs) ++readers[id];
    }
    for (const int id : outputs) ++readers[id];
    return readers;
  }

  std::string name;
  std::vector<Value> values;
  std::vector<Node> nodes;  // In the order in which they run. Losses and metrics have no output.
  std::vector<GraphInput> inputs;
  std::vector<int> outputs;  // Row-major values.
  // In the order that Layout needs, the loss first. The steps of a user's cell share theirs.
  google::protobuf::RepeatedPtrField<proto::TensorSpec> tensors;
};

}  // namespace lockstep
