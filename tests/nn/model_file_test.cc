#include "nn/model_file.h"

#include "nn/build.h"
#include "tests/support/status.h"

namespace lockstep {
namespace {

using ::testing::ElementsAre;

absl::StatusOr<Graph> Build(std::string_view text, const DataShapes& data = {}) {
  ASSIGN_OR_RETURN(const ModelFile file, ParseModel(text, "m.model", {}));
  return BuildGraph(file, {.data = data, .invent_missing = data.empty()});
}

// `line` is the third line of a model.
absl::StatusOr<Graph> BuildWith(std::string_view line) {
  return Build(
      absl::StrCat("input { name: 'data' shape: [3, 8, 8] }\nlayer { name: 'c' conv { channels: 4 "
                   "kernel: 3 } }\n",
                   line, "\nloss { type: mse }"));
}

TEST(ModelFile, AMistakeIsReportedWithItsLine) {
  for (const auto& [line, words] : std::vector<std::pair<std::string, std::string>>{
           {"layer { name: 's' input: ['c', 'data'] add {} }",
            "line 3, layer s: expected 'data' to have the shape [4, 6, 6], like 'c', found [3, 8, "
            "8]"},
           {"layer { name: 'd' conv { channels: 2 kernel: 7 } }",
            "line 3, layer d: expected 'c' to have the shape [4, 7, 7] or larger, found [4, 6, 6]"},
           {"layer { name: 'r' lstm { hidden: 2 } }",
            "line 3, layer r: expected 'c' to have the shape [steps, features], found [4, 6, 6]"},
           {"layer { name: 'r' reshape { shape: [5, -1] } }",
            "line 3, layer r: expected 'c' to have the shape of as many values as [5, -1]"},
           {"layer { conv { chanels: 2 } }",
            "line 3: unknown field 'chanels'; did you mean 'channels'?"},
           {"layer { upsample { mode: cubic } }", "line 3: unknown mode 'cubic'; the choices are"},
           {"metric { type: acuracy }", "unknown type 'acuracy'; did you mean 'accuracy'?"},
           {"layer { name: 'd' input: 'cc' relu {} }",
            "line 3, layer d: there is no input or earlier layer 'cc'; did you mean 'c'?"},
           {"layer { name: 'c' relu {} }", "line 3: the name 'c' is taken"},
           {"layer { name: 'd' }", "line 3: the layer has no type"},
           {"layer { conv { channels: 6 kernel: 1 groups: 3 } }", "3 groups must divide"},
           {"layer { conv { channels: 2 kernel: [1, 1, 1] } }", "kernel has 3 sizes"},
           {"layer { dense {} set: 'units = 2 * width' }",
            "line 3: in '2 * width': there is no variable 'width'"},
           {"layer { dense {} set: 'units = 3 / 2' }", "whole number"},
           {"layer { dropout { rate: 1 } }", "below 1"},
           {"layer { input: 'data' dense { units: 1 } }",
            "line 2, layer c: its output does not lead to the loss"},
           {"layer { embedding { rows: 2 width: 2 } }", "must be an array of the data"},
           {"block { name: 'b' layer { use { block: 'b' } } } layer { use { block: 'b' } }",
            "does 'b' use itself?"},
           {"block { name: 'b' layer { relu {} } } layer { use { block: 'b' repeat: 1000000000000 "
            "} }",
            "past the limit of 20000 layers"},
           {"layer { flatten {} } layer { dense { units: 16000000 } }",
            "it must have from 1 to 2147483648 values"},
       }) {
    EXPECT_THAT(BuildWith(line), IsBadInput(words));
  }
}

TEST(ModelFile, AStateWiredIntoALossIsReportedEvenIfItsShapeFits) {
  const std::string model =
      "input { name: 'data' }\nlayer { name: 'r' lstm { hidden: 4 layers: 3 } }\nloss { type: mse "
      "input: 'r.c' }";
  EXPECT_THAT(Build(model, {{"data", {10, 1}}, {"label", {10, 4}}}),
              IsBadInput("line 3, loss: expected 'r.c' to have the shape [10, 4], to go with "
                         "'label' [10, 4], found [3, 4]; that is a recurrent state"));
  EXPECT_THAT(Build(model, {{"data", {3, 1}}, {"label", {3, 4}}}), IsBadInput("recurrent state"));
}

TEST(ModelFile, AnInitialStateMustFitOneSample) {
  EXPECT_THAT(Build(*BuiltInModel("lstm"), {{"data", {10, 1}}, {"label", {10}}, {"h0", {8, 40}}}),
              IsBadInput("expected shape [3, 40], found [8, 40]"));
  EXPECT_EQ(Must(Build(*BuiltInModel("lstm"), {{"data", {17}}, {"label", {17}}, {"c0", {3, 40}}}))
                .inputs.size(),
            3);
}

TEST(ModelFile, BlocksNestRepeatAndTakeVariables) {
  const Graph graph = Must(Build(R"(
    variable: "width = 2"
    input { name: "data" shape: 3 }
    block { name: "one" layer { name: "fc" dense { bias: false } set: "units = width + index" } }
    block { name: "two" layer { name: "in" use { block: "one" repeat: 2 } set: "width = 2 * width" }
                        layer { name: "extra" when: "width - 2" dense { units: 9 } }
                        layer { input: ["extra", "input2"] concat {} } }
    layer { name: "outer" input: ["data", "data"] use { block: "two" } }
    loss { type: l1 })"));
  std::vector<std::string> tensors;
  for (const proto::TensorSpec& tensor : graph.tensors)
    tensors.push_back(tensor.name() + ShapeText(tensor.shape()));
  EXPECT_THAT(tensors,
              ElementsAre("loss[]", "outer.in.0.fc.weight[4, 3]", "outer.in.1.fc.weight[5, 4]"));
  EXPECT_THAT(graph.values[graph.outputs[0]].shape, ElementsAre(8));
}

}  // namespace
}  // namespace lockstep
