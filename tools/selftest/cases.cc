#include "tools/selftest/cases.h"

#include <algorithm>

#include "absl/strings/str_cat.h"

namespace lockstep {
namespace {

std::string Model(std::string_view shape, std::string_view first, std::string_view rest,
                  std::string_view loss) {
  return absl::StrCat("input { name: 'data' shape: [", shape, "] }\nlayer { name: 'x' ", first,
                      " }\n", rest, "\n", loss);
}

// 'x' has 6 channels, which come last in memory.
std::string OnImages(std::string_view shape, std::string_view layers) {
  return Model(shape, "conv { channels: 6 kernel: 1 }", layers, "loss { type: mse }");
}

// 'x' has 7 values on its last axis.
std::string OnRows(std::string_view shape, std::string_view layers,
                   std::string_view loss = "loss { type: mse }") {
  return Model(shape, "dense { units: 7 }", layers, loss);
}

// Every output of the layer 'r' reaches the loss.
std::string AllOutputs(bool with_c) {
  return absl::StrCat(
      "layer { name: 's' input: 'r.sequence' flatten {} } layer { name: 'l' input: 'r.last' "
      "flatten {} }\n"
      "layer { name: 'h' input: 'r.h' flatten {} } layer { name: 'c' input: '",
      with_c ? "r.c" : "r.h", "' flatten {} }\nlayer { input: ['s', 'l', 'h', 'c'] concat {} }");
}

void AddWindowCases(std::vector<LayerCase>& cases) {
  cases.insert(
      cases.end(),
      {
          {"conv_1d",
           OnImages("3, 23",
                    "layer { conv { channels: 5 kernel: 4 stride: 2 padding: 3 dilation: 2 } }")},
          {"conv_2d",
           OnImages(
               "1, 9, 11",
               "layer { conv { channels: 19 kernel: [3, 2] stride: [2, 1] padding: [1, 0] } }")},
          {"conv_2d_wide", OnImages("2, 7, 5",
                                    "layer { conv { channels: 35 kernel: 3 padding: 1 } } layer { "
                                    "conv { channels: 67 kernel: 1 stride: 2 bias: false } }")},
          {"conv_groups",
           OnImages("2, 7, 9",
                    "layer { conv { channels: 9 kernel: 3 groups: 3 dilation: [1, 2] } }")},
          {"conv_depthwise",
           OnImages("2, 7, 9",
                    "layer { conv { channels: 6 kernel: 3 groups: 6 stride: 2 padding: 1 } }")},
          {"conv_3d", OnImages("2, 5, 6, 7",
                               "layer { conv { channels: 4 kernel: [3, 2, 3] stride: [1, 2, 3] "
                               "padding: 1 groups: 2 } }")},
          {"conv_3d_dilated",
           OnImages("2, 5, 6, 7",
                    "layer { conv { channels: 4 kernel: 3 dilation: 2 padding: 1 } }")},
          {"max_pool", OnImages("3, 7, 9", "layer { max_pool { kernel: 2 } }")},
          {"max_pool_overlapping",
           OnImages("3, 9, 8", "layer { max_pool { kernel: 3 stride: 2 padding: 1 } }")},
          {"max_pool_3d", OnImages("3, 5, 4, 7", "layer { max_pool { kernel: [2, 1, 3] } }")},
          {"average_pool",
           OnImages("3, 9, 8", "layer { average_pool { kernel: 3 stride: 2 padding: 1 } }")},
          {"average_pool_1d", OnImages("3, 11", "layer { average_pool { kernel: 4 stride: 3 } }")},
          {"global_max_pool", OnImages("3, 19, 17", "layer { global_max_pool {} }")},
          {"global_average_pool", OnImages("3, 3, 5, 7", "layer { global_average_pool {} }")},
      });
}

void AddRecurrentCases(std::vector<LayerCase>& cases) {
  cases.insert(
      cases.end(),
      {
          {"lstm", OnRows("5, 3", "layer { lstm { hidden: 19 } }")},
          {"lstm_one_step", OnRows("1, 3", "layer { lstm { hidden: 3 } }")},
          {"lstm_stacked_bidirectional",
           OnRows("4, 3",
                  "layer { name: 'r' lstm { hidden: 5 layers: 2 bidirectional: true h0: 'learned' "
                  "c0: 'random' } }" +
                      AllOutputs(true))},
          {"lstm_state_from_embedding",
           OnRows("4, 3",
                  "input { name: 'id' } layer { name: 'e' input: 'id' embedding { rows: 3 width: "
                  "10 dense: true } }\n"
                  "layer { input: 'x' lstm { hidden: 5 layers: 2 c0: 'e' } }")},
          {"gru", OnRows("5, 3",
                         "layer { name: 'r' gru { hidden: 17 bidirectional: true } } layer { "
                         "input: 'r.last' tanh {} }")},
          {"gru_stacked",
           OnRows(
               "4, 3",
               "layer { name: 'r' gru { hidden: 5 layers: 2 bidirectional: true h0: 'learned' } }" +
                   AllOutputs(false))},
          {"conv_lstm_2d_sequence",
           OnRows("3, 2, 5, 4",
                  "layer { name: 'r' conv_lstm { dimensions: 2 channels: 3 kernel: 2 state_kernel: "
                  "3 h0: 'learned' c0: 'learned' } }" +
                      AllOutputs(true))},
          {"conv_lstm_3d_one_step", OnImages("2, 3, 4, 5",
                                             "layer { conv_lstm { dimensions: 3 channels: 5 "
                                             "kernel: 3 padding: 1 activation: sigmoid } }")},
          {"conv_lstm_3d_sequence", OnRows("2, 2, 2, 1, 4",
                                           "layer { conv_lstm { dimensions: 3 channels: 1 kernel: "
                                           "3 padding: 1 activation: relu } }")},
      });
}

void AddRaggedCases(std::vector<LayerCase>& cases) {
  const std::string peephole = R"(
    input { name: 'n' }
    block {
      name: 'step'
      layer { name: 'both' input: ['input', 'h'] concat {} }
      layer { name: 'gates' dense { units: 10 } }
      layer { name: 'peep' parameter { shape: 5 } }
      layer { name: 'seen' input: ['peep', 'c'] multiply {} }
      layer { name: 'f' input: 'gates' slice { end: 5 } }
      layer { input: ['f', 'seen'] add {} }
      layer { name: 'forget' sigmoid {} }
      layer { name: 'kept' input: ['forget', 'c'] multiply {} }
      layer { name: 'g' input: 'gates' slice { begin: 5 } }
      layer { name: 'new_c' input: ['kept', 'g'] add {} }
      layer { dropout { rate: 0.2 } }
      layer { name: 'new_h' tanh {} }
    })";
  const auto cell = [&](std::string_view options) {
    return OnRows("4, 3",
                  absl::StrCat(peephole, "layer { name: 'r' cell { block: 'step' ", options,
                               " state { name: 'h' shape: 5 next: 'new_h' initial: 'learned' } "
                               "state { name: 'c' shape: 5 next: 'new_c' } } }",
                               AllOutputs(true)));
  };
  const auto ragged = [](std::string_view shape, std::string_view layer, bool with_c) {
    return OnRows(shape, absl::StrCat("input { name: 'n' } layer { name: 'r' ", layer, " }",
                                      AllOutputs(with_c)));
  };
  cases.insert(
      cases.end(),
      {{"lstm_lengths", ragged("4, 3",
                               "lstm { hidden: 5 layers: 2 bidirectional: true h0: 'learned' c0: "
                               "'learned' lengths: 'n' }",
                               true)},
       {"gru_lengths", ragged("4, 3", "gru { hidden: 5 bidirectional: true lengths: 'n' }", false)},
       {"conv_lstm_lengths",
        ragged("3, 2, 4", "conv_lstm { dimensions: 1 channels: 3 kernel: 3 lengths: 'n' }", true)},
       {"cell", cell("")},
       {"cell_reverse_lengths", cell("reverse: true lengths: 'n'")},
       {"cell_of_convolutions",
        OnRows(
            "3, 2, 4",
            "block { name: 'step' layer { input: ['input', 'h'] concat {} } layer { name: 'conv' "
            "conv { channels: 3 kernel: 3 padding: 1 } } layer { name: 'new_h' tanh {} } }\n"
            "layer { cell { block: 'step' state { name: 'h' shape: [3, 7] next: 'new_h' } } }")}});
}

// The factor takes values past the bends at 3 and 6.
std::string Steep(std::string_view activation) {
  return OnRows("5, 3",
                absl::StrCat("layer { name: 'p' parameter { shape: [5, 7] value: 4 } } layer { "
                             "input: ['x', 'p'] multiply {} } layer { ",
                             activation, " {} } layer { tanh {} }"));
}

void AddSegmentationCases(std::vector<LayerCase>& cases) {
  for (const char* name : {"gelu", "silu", "relu6", "hardswish", "hardsigmoid"})
    cases.push_back({name, Steep(name)});
  cases.insert(
      cases.end(),
      {{"multiply_by_channel", OnImages("6, 3, 5",
                                        "layer { name: 'g' global_average_pool {} } layer { input: "
                                        "['g', 'x', 'data'] multiply {} }")},
       {"slice",
        OnImages("2, 4, 5",
                 "layer { slice { begin: 1 end: -2 } } layer { slice { axis: 1 begin: -3 } }")},
       {"softmax",
        OnRows("2, 3",
               "layer { dense { units: 41 } } layer { softmax {} } layer { layer_norm {} }")},
       {"softmax_of_channels", OnImages("2, 3, 5", "layer { softmax { axis: 0 } }")},
       {"group_norm", OnImages("2, 3, 5", "layer { group_norm { groups: 2 } }")},
       {"upsample", OnImages("2, 3, 4", "layer { upsample { factor: [2, 3] } }")},
       {"upsample_linear",
        OnImages("2, 2, 1, 3", "layer { upsample { factor: [3, 2, 2] mode: linear } }")},
       {"transposed_conv",
        OnImages("2, 3, 4", "layer { transposed_conv { channels: 5 kernel: 2 stride: 2 } }")},
       {"transposed_conv_padded",
        OnImages("2, 3, 4",
                 "layer { transposed_conv { channels: 4 kernel: 3 stride: [2, 3] padding: 1 "
                 "output_padding: [1, 2] dilation: [1, 2] groups: 2 bias: false } }")},
       {"cross_entropy_of_pixels",
        Model("2, 3, 5", "conv { channels: 6 kernel: 1 }", "",
              "loss { type: cross_entropy axis: 0 ignore: 255 } metric { type: accuracy }")},
       {"mse_with_ignored",
        OnRows("2, 3", "", "loss { type: mse ignore: -1 } metric { type: mae }")}});
}

// What nn/fusion.h rewrites, and what looks like it and must stay.
void AddFusionCases(std::vector<LayerCase>& cases) {
  const auto with = [](std::string_view layers) {
    return OnImages("6, 4, 5", absl::StrCat("layer { name: 't' tanh {} } layer { name: 'n' "
                                            "batch_norm {} } ",
                                            layers, " layer { conv { channels: 3 kernel: 1 } }"));
  };
  cases.insert(
      cases.end(),
      {{"batch_norm_relu", with("layer { relu {} }")},
       {"batch_norm_add", with("layer { input: ['x', 'n'] add {} }")},
       {"batch_norm_add_data_relu",
        with("layer { input: ['n', 'data'] add {} } layer { relu {} }")},
       {"batch_norm_relu_add",
        with("layer { name: 'r' relu {} } layer { input: ['r', 't'] add {} }")},
       {"batch_norm_read_twice",
        with("layer { name: 'r' relu {} } layer { input: ['r', 'n'] add {} }")},
       {"residual_blocks",
        with("layer { name: 'm' input: 'data' batch_norm {} } layer { input: ['n', 'm'] add {} } "
             "layer { name: 'y' relu {} } layer { conv { channels: 6 kernel: 1 bias: false } } "
             "layer { name: 'k' batch_norm {} } layer { input: ['k', 'y'] add {} } "
             "layer { relu {} }")},
       {"residual_block_of_convolutions",
        OnImages("3, 5, 4",
                 "layer { name: 'p' conv { channels: 19 kernel: 1 bias: false } } layer { "
                 "batch_norm {} } "
                 "layer { conv { channels: 19 kernel: 3 padding: 1 bias: false } } layer { name: "
                 "'n' batch_norm {} } "
                 "layer { name: 's' input: ['n', 'p'] add {} } layer { input: ['s', 'p', 's'] add "
                 "{} } layer { average_pool { kernel: 2 } }")},
       {"convolutions_with_batch_norms",
        OnImages("9, 6, 5",
                 "layer { conv { channels: 12 kernel: 3 stride: 2 padding: 1 bias: false } } layer "
                 "{ name: 's' "
                 "batch_norm { scale: false } } layer { input: 'data' conv { channels: 12 kernel: "
                 "1 stride: 2 bias: false } } layer { name: 'n' batch_norm {} } layer { name: 't' "
                 "input: 's' tanh {} } layer { input: ['t', 'n'] add {} } layer { relu {} }")},
       {"batch_norm_of_a_frozen_layer",
        Model("3, 5, 4", "conv { channels: 6 kernel: 1 }",
              "layer { name: 'frozen' input: 'data' conv { channels: 6 kernel: 1 bias: false } } "
              "layer { name: 'n' batch_norm {} } layer { input: ['n', 'x'] add {} }",
              "loss { type: mse }")},
       {"relu_max_pool", OnImages("3, 7, 9",
                                  "layer { relu {} } layer { max_pool { kernel: 3 stride: 2 "
                                  "padding: 1 } } layer { global_max_pool {} }")}});
}

// `layer` on `channels` channels. The data and the target have 4, so that they are quick to make.
std::string Wide(int64_t channels, std::string_view positions, std::string_view layer) {
  return Model(
      absl::StrCat("4, ", positions), absl::StrCat("conv { channels: ", channels, " kernel: 1 }"),
      absl::StrCat(layer, " layer { conv { channels: 4 kernel: 1 } }"), "loss { type: mse }");
}

class ResNetCases {
 public:
  explicit ResNetCases(int64_t side) {
    side = Conv(3, side, 64, 7, 2);
    Add("max_pool", 64, side, "layer { max_pool { kernel: 3 stride: 2 padding: 1 } }");
    side = (side + 1) / 2;
    int64_t channels = 64;
    for (const int64_t width : {64, 128, 256, 512}) {
      for (const int64_t stride : {width == 64 ? 1 : 2, 1}) {
        if (channels != 4 * width) Conv(channels, side, 4 * width, 1, stride);
        side = Conv(width, Conv(channels, side, width, 1, 1), width, 3, stride);
        Conv(width, side, channels = 4 * width, 1, 1);
      }
    }
    cases.push_back(
        {"head", Model(absl::StrCat("4, ", side, ", ", side), "conv { channels: 2048 kernel: 1 }",
                       "layer { global_average_pool {} } layer { dense { units: 1000 } }",
                       "loss { type: cross_entropy }")});
  }

  std::vector<LayerCase> cases;

 private:
  // Adds its BatchNorm too, and returns the output's side.
  int64_t Conv(int64_t channels, int64_t side, int64_t out, int64_t kernel, int64_t stride) {
    Add(absl::StrCat("conv", kernel, "_s", stride, "_to_", out), channels, side,
        absl::StrCat("layer { tanh {} } layer { conv { channels: ", out, " kernel: ", kernel,
                     " stride: ", stride, " padding: ", kernel / 2, " bias: false } }"));
    side = (side - 1) / stride + 1;
    Add("batch_norm", out, side, "layer { tanh {} } layer { batch_norm {} }");
    return side;
  }

  void Add(std::string_view kind, int64_t channels, int64_t side, std::string_view layer) {
    std::string name = absl::StrCat(kind, "_on_", channels, "x", side, "x", side);
    if (std::ranges::count(cases, name, &LayerCase::name) == 0)
      cases.push_back({std::move(name), Wide(channels, absl::StrCat(side, ", ", side), layer)});
  }
};

}  // namespace

std::vector<LayerCase> RealCases(int64_t side) {
  std::vector<LayerCase> cases = ResNetCases(side).cases;
  const auto on_steps = [&](std::string_view layers, std::string_view loss = "loss { type: mse }") {
    return Model(absl::StrCat(side / 4, ", 16"), absl::StrCat("dense { units: ", side, " }"),
                 layers, loss);
  };
  cases.insert(
      cases.end(),
      {{"conv_3d_dilated",
        Wide(32, absl::StrCat("8, ", side / 7, ", ", side / 7),
             "layer { tanh {} } layer { conv { channels: 32 kernel: 3 dilation: 2 padding: 2 } }")},
       {"lstm", on_steps(absl::StrCat("layer { lstm { hidden: ", 2 * side, " } }"))},
       {"gru", on_steps(absl::StrCat("layer { gru { hidden: ", side, " bidirectional: true } }"))},
       {"layer_norm", on_steps("layer { layer_norm {} }")},
       {"vocabulary", on_steps(absl::StrCat("layer { dense { units: ", 32 * side, " } }"),
                               "loss { type: cross_entropy }")}});
  return cases;
}

std::vector<LayerCase> LayerCases() {
  std::vector<LayerCase> cases = {
      {"dense",
       OnRows("13", "layer { dense { units: 37 } } layer { dense { units: 1 bias: false } }")},
      {"relu", OnRows("5, 3", "layer { relu {} }")},
      {"tanh_then_relu",
       OnRows("5, 3", "layer { tanh {} } layer { flatten {} } layer { relu {} }")},
      {"dense_wide", OnRows("5, 3", "layer { dense { units: 37 } } layer { dense { units: 41 } }")},
      {"sigmoid", OnRows("5, 3", "layer { sigmoid {} }")},
      {"dropout", OnRows("5, 3", "layer { dropout { rate: 0.3 } }")},
      {"batch_norm",
       OnImages("3, 5, 3", "layer { tanh {} } layer { batch_norm {} } layer { tanh {} }")},
      {"batch_norm_frozen", OnImages("3, 5, 3", "layer { name: 'frozen' batch_norm {} }")},
      {"batch_norm_of_rows",
       OnRows("3", "layer { tanh {} } layer { batch_norm { scale: false epsilon: 0.01 } }")},
      {"batch_norm_of_the_input", Model("3, 2, 5, 3", "batch_norm {}", "", "loss { type: mse }")},
      {"layer_norm", OnRows("5, 3", "layer { layer_norm {} }")},
      {"layer_norm_wide", OnRows("2, 3", "layer { dense { units: 75 } } layer { layer_norm {} }")},
      {"layer_norm_of_the_input",
       Model("3, 5, 3", "layer_norm { axes: 2 }", "", "loss { type: mse }")},
      {"add", OnImages("6, 3, 5",
                       "layer { name: 't' tanh {} } layer { input: ['t', 'data', 'x', 't'] add {} "
                       "} layer { relu {} }")},
      {"concat_channels", OnImages("2, 3, 5", "layer { input: ['x', 'data', 'x'] concat {} }")},
      {"concat_rows", OnImages("6, 3, 5", "layer { input: ['data', 'x'] concat { axis: -2 } }")},
      {"reshape",
       OnImages("2, 3, 5",
                "layer { reshape { shape: [9, -1] } } layer { conv { channels: 2 kernel: 3 } }")},
      {"embedding",
       Model("5", "embedding { rows: 7 width: 3 dense: true }", "", "loss { type: mse }")},
      {"cross_entropy",
       OnRows(
           "3", "",
           "loss { type: cross_entropy } metric { type: accuracy } metric { type: top_k k: 3 }")},
      {"cross_entropy_wide", Model("3", "dense { units: 75 }", "",
                                   "loss { type: cross_entropy } metric { type: top_k k: 40 }")},
      {"cross_entropy_of_a_sequence",
       OnRows("4, 3", "", "loss { type: cross_entropy } metric { type: accuracy }")},
      {"binary_cross_entropy",
       OnRows("3", "", "loss { type: binary_cross_entropy } metric { type: accuracy }")},
      {"l1", OnRows("2, 3", "", "loss { type: l1 } metric { type: mse } metric { type: mae }")},
  };
  AddWindowCases(cases);
  AddRecurrentCases(cases);
  AddRaggedCases(cases);
  AddSegmentationCases(cases);
  AddFusionCases(cases);
  return cases;
}

}  // namespace lockstep
