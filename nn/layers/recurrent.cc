// LSTM, GRU and ConvLSTM, put together from cells.

#include <array>

#include "nn/layers/cell.h"
#include "nn/layers/initial_state.h"
#include "nn/layers/layers.h"
#include "nn/layers/lengths.h"
#include "nn/layers/window.h"

namespace lockstep {
namespace {

using States = std::array<std::optional<int>, 2>;  // h0 and c0.

constexpr std::array kStateEndings = {".h", ".c"};

// Returns the sequence, the last h and, for an LSTM, the last c. `state` is like one of those two.
absl::StatusOr<std::vector<int>> AddCell(SequenceSpec sizes, int input, const Lengths& lengths,
                                         const States& initial, const std::vector<int>& tensors,
                                         const Value& sequence, const Value& state,
                                         GraphBuilder& builder) {
  std::vector<int> inputs = {input};
  for (const std::optional<int>& value : initial) {
    if (value) inputs.push_back(*value);
  }
  sizes.is_ragged = lengths.value().has_value();
  if (sizes.is_ragged) inputs.push_back(*lengths.value());
  std::vector<Value> outputs(sizes.kind == CellStep::kLstm ? 3 : 2, state);
  outputs[0] = sequence;
  return builder.AddNode(
      std::make_shared<CellLayer>(sizes, initial[0].has_value(), initial[1].has_value()), inputs,
      tensors, outputs);
}

template <typename Options>
absl::StatusOr<States> AddInitialStates(const Options& options, const Value& state,
                                        GraphBuilder& builder) {
  States states;
  ASSIGN_OR_RETURN(states[0], AddInitialState("h0", options.h0(), state, builder));
  ASSIGN_OR_RETURN(states[1], AddInitialState("c0", options.c0(), state, builder));
  return states;
}

absl::StatusOr<std::vector<int>> AddDenseTensors(const SequenceSpec& sizes,
                                                 const std::string& ending, GraphBuilder& builder) {
  const int64_t hidden = sizes.from_state.in_channels;
  const int64_t gates = sizes.from_state.out_channels;
  const std::array<std::pair<const char*, Shape>, 4> shapes = {
      {{"weight_ih", {gates, sizes.from_input.in_channels}},
       {"weight_hh", {gates, hidden}},
       {"bias_ih", {gates}},
       {"bias_hh", {gates}}}};
  std::vector<int> tensors;
  for (const auto& [name, shape] : shapes) {
    ASSIGN_OR_RETURN(tensors.emplace_back(),
                     builder.AddUniformWeight(name + ending, shape, hidden));
  }
  return tensors;
}

absl::StatusOr<int> Joined(int64_t axis, const std::vector<int>& parts, GraphBuilder& builder) {
  return parts.size() == 1 ? parts[0] : AddConcat(axis, parts, builder);
}

}  // namespace

absl::StatusOr<int> AddRecurrent(CellStep::Kind kind, const proto::Layer::Recurrent& options,
                                 int input, GraphBuilder& builder) {
  if (builder.value(input).shape.size() != 2)
    return ShapeError(builder.value(input), "[steps, features]");
  RETURN_IF_ERROR(CheckRange("hidden", options.hidden(), 1));
  RETURN_IF_ERROR(CheckRange("layers", options.layers(), 1, 1000));
  if (kind == CellStep::kGru && options.has_c0()) return BadInput("a GRU has no c0");
  const int64_t steps = builder.value(input).shape[0];
  const int64_t hidden = options.hidden();
  const int64_t gates = CellStep{kind}.num_gates() * hidden;
  const int64_t directions = options.bidirectional() ? 2 : 1;
  const Value all_states = {.shape = {options.layers() * directions, hidden}, .is_state = true};
  const Value one_state = {.shape = {hidden}};
  ASSIGN_OR_RETURN(const States initial, AddInitialStates(options, all_states, builder));
  ASSIGN_OR_RETURN(int sequence, InLayout(input, kRowMajor, builder));
  ASSIGN_OR_RETURN(const Lengths lengths, Lengths::Find(options.lengths(), steps, builder));
  ASSIGN_OR_RETURN(sequence, lengths.Mask(sequence, builder));
  std::array<std::vector<int>, 2> last_states;
  for (int64_t layer = 0; layer < options.layers(); ++layer) {
    std::vector<int> sequences;
    for (int64_t direction = 0; direction < directions; ++direction) {
      const SequenceSpec sizes = {
          .kind = kind,
          .steps = steps,
          .reverse = direction == 1,
          .from_input = {.in_channels = builder.value(sequence).shape[1], .out_channels = gates},
          .from_state = {.in_channels = hidden, .out_channels = gates}};
      States own;
      for (size_t i = 0; i < own.size(); ++i) {
        if (!initial[i]) continue;
        ASSIGN_OR_RETURN(own[i],
                         AddPart(*initial[i], layer * directions + direction, one_state, builder));
      }
      ASSIGN_OR_RETURN(
          const std::vector<int> tensors,
          AddDenseTensors(sizes, absl::StrCat("_l", layer, sizes.reverse ? "_reverse" : ""),
                          builder));
      ASSIGN_OR_RETURN(const std::vector<int> outputs,
                       AddCell(sizes, sequence, lengths, own, tensors, {.shape = {steps, hidden}},
                               one_state, builder));
      sequences.push_back(outputs[0]);
      for (size_t i = 1; i < outputs.size(); ++i) last_states[i - 1].push_back(outputs[i]);
    }
    ASSIGN_OR_RETURN(sequence, Joined(1, sequences, builder));
  }
  for (size_t i = 0; i < last_states.size() && !last_states[i].empty(); ++i) {
    ASSIGN_OR_RETURN(const int flat, Joined(0, last_states[i], builder));
    ASSIGN_OR_RETURN(const int state, AddPart(flat, 0, all_states, builder));
    RETURN_IF_ERROR(builder.Publish(state, kStateEndings[i]));
  }
  ASSIGN_OR_RETURN(sequence, lengths.Mask(sequence, builder));
  RETURN_IF_ERROR(lengths.Publish(sequence, {.shape = {directions * hidden}}, builder));
  return sequence;
}

absl::StatusOr<int> AddConvLstm(const proto::Layer::ConvLstm& options, int input,
                                GraphBuilder& builder) {
  RETURN_IF_ERROR(CheckRange("dimensions", options.dimensions(), 1, 3));
  RETURN_IF_ERROR(CheckRange("channels", options.channels(), 1));
  const Value x = builder.value(input);
  const size_t axes = options.dimensions();
  if (x.shape.size() != axes + 1 && x.shape.size() != axes + 2) {
    return ShapeError(
        x, absl::StrCat("[channels, ...] or [steps, channels, ...] with ", axes, " spatial axes"));
  }
  const int channel_axis = x.shape.size() == axes + 2 ? 1 : 0;
  const Shape frame(x.shape.begin() + channel_axis, x.shape.end());
  const int64_t hidden = options.channels();
  ASSIGN_OR_RETURN(
      const Window input_window,
      MakeWindow({.kernel = options.kernel(), .padding = options.padding()}, frame, x));
  const Value state = {.shape = WithAxes({hidden}, input_window.output(), axes),
                       .channel_axis = 0,
                       .is_state = true};

  const auto& state_kernel =
      options.state_kernel().empty() ? options.kernel() : options.state_kernel();
  Shape state_padding;
  for (const int64_t size : state_kernel) {
    if (size % 2 == 0)
      return BadInput("the state keeps its size only with an odd state_kernel, not ", size);
    state_padding.push_back(size / 2);
  }
  ASSIGN_OR_RETURN(const Window state_window,
                   MakeWindow({.kernel = state_kernel, .padding = state_padding}, state.shape, x));
  constexpr std::array kActivations = {Activation::kTanh, Activation::kRelu, Activation::kSigmoid};
  const SequenceSpec sizes = {
      .activation = kActivations[options.activation()],
      .steps = channel_axis == 1 ? x.shape[0] : 1,
      .from_input = {.in_channels = frame[0], .out_channels = 4 * hidden, .window = input_window},
      .from_state = {.in_channels = hidden, .out_channels = 4 * hidden, .window = state_window}};

  ASSIGN_OR_RETURN(const States initial, AddInitialStates(options, state, builder));
  std::vector<int> tensors(4);
  for (const int i : {0, 1}) {
    const ConvSpec& spec = i == 0 ? sizes.from_input : sizes.from_state;
    const std::string name = i == 0 ? "i2h" : "h2h";
    const int64_t fan_in = spec.in_channels * Volume(spec.window.kernel);
    ASSIGN_OR_RETURN(tensors[i], builder.AddUniformWeight(name + ".weight",
                                                          WithAxes({4 * hidden, spec.in_channels},
                                                                   spec.window.kernel, axes),
                                                          fan_in));
    ASSIGN_OR_RETURN(tensors[2 + i],
                     builder.AddUniformWeight(name + ".bias", {4 * hidden}, fan_in));
  }
  Value sequence = {.shape = state.shape, .channel_axis = channel_axis};
  if (channel_axis == 1) sequence.shape.insert(sequence.shape.begin(), sizes.steps);
  ASSIGN_OR_RETURN(input, InLayout(input, channel_axis, builder));
  ASSIGN_OR_RETURN(const Lengths lengths, Lengths::Find(options.lengths(), sizes.steps, builder));
  ASSIGN_OR_RETURN(input, lengths.Mask(input, builder));
  ASSIGN_OR_RETURN(const std::vector<int> outputs,
                   AddCell(sizes, input, lengths, initial, tensors, sequence, state, builder));
  for (const int i : {0, 1}) RETURN_IF_ERROR(builder.Publish(outputs[1 + i], kStateEndings[i]));
  ASSIGN_OR_RETURN(const int masked, lengths.Mask(outputs[0], builder));
  RETURN_IF_ERROR(lengths.Publish(masked, {.shape = state.shape, .channel_axis = 0}, builder));
  return masked;
}

}  // namespace lockstep
