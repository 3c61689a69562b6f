#include <cstdio>
#include <map>
#include <set>

#include "absl/strings/str_format.h"
#include "base/text.h"
#include "engine/problem.h"
#include "job/job.h"
#include "tools/cli/commands.h"
#include "tools/cli/table.h"

namespace lockstep {
namespace {

struct Cost {
  int64_t parameters = 0;
  double flops = 0;
};

struct LayerCost {
  std::string name;
  std::string type;
  std::string shape;
  Cost cost;
};

// A layer of the file may be several nodes, and in a cell it has them for every step.
std::vector<LayerCost> CostsOf(const Graph& graph) {
  std::vector<LayerCost> layers;
  std::map<std::string, size_t> places;
  std::set<int> counted;
  for (const Node& node : graph.nodes) {
    if (node.type == "output") continue;
    const auto [place, is_new] = places.emplace(node.name + " " + node.type, layers.size());
    LayerCost& layer = is_new ? layers.emplace_back(node.name, node.type) : layers[place->second];
    layer.shape = node.outputs.empty() ? "" : ShapeText(graph.values[node.outputs[0]].shape);
    layer.cost.flops += node.layer->traits().flops_per_sample;
    for (const int id : node.tensors) {
      if (graph.tensors[id].kind() == proto::TensorSpec::WEIGHT && counted.insert(id).second)
        layer.cost.parameters += NumValues(graph.tensors[id].shape());
    }
  }
  return layers;
}

absl::StatusOr<Graph> GraphToDescribe(const proto::Job& job) {
  ASSIGN_OR_RETURN(ModelFile model, LoadModel(job));
  if (job.data_train().empty()) return BuildWithoutData(model, job);
  ASSIGN_OR_RETURN(Problem problem, Problem::ForTraining(job, 0, std::move(model)));
  RETURN_IF_ERROR(problem.Bind(problem.train.fields()));
  return *std::move(problem.graph);
}

}  // namespace

absl::StatusOr<int> DescribeCommand(const CommandLine& line) {
  ASSIGN_OR_RETURN(proto::Job job, JobFromFlags());
  if (line.rest.size() > (WasGiven(job, "model") ? 0 : 1))
    return BadInput("give one model: lockstep describe --model=MODEL");
  if (!line.rest.empty()) job.set_model(line.rest[0]);
  ASSIGN_OR_RETURN(const Graph graph, GraphToDescribe(job));

  std::vector<std::vector<std::string>> rows = {{"layer", "type", "shape", "parameters", "FLOPs"}};
  for (const GraphInput& input : graph.inputs) {
    if (!input.weigh)
      rows.push_back({input.name, "input", ShapeText(graph.values[input.value].shape), "", ""});
  }
  Cost total;
  for (const LayerCost& layer : CostsOf(graph)) {
    total.parameters += layer.cost.parameters;
    total.flops += layer.cost.flops;
    rows.push_back({layer.name, layer.type, layer.shape,
                    layer.cost.parameters > 0 ? absl::StrCat(layer.cost.parameters) : "",
                    layer.cost.flops > 0 ? NumberText(layer.cost.flops) : ""});
  }
  std::printf(
      "%s\n%s: %s; %s FLOPs (%.3g G) in one sample's forward pass, counting the products and sums "
      "of convolutions and matrices\n",
      Table(rows, {3, 5}).c_str(), Printable(graph.name).c_str(),
      Count(total.parameters, "parameter").c_str(), NumberText(total.flops).c_str(),
      total.flops / 1e9);
  return 0;
}

}  // namespace lockstep
