// A user's recurrent cell: the layers of its block are added once for each step, and share their
// tensors. So any back end runs it, and the usual backward pass goes through time.

#include "base/text.h"
#include "nn/layers/initial_state.h"
#include "nn/layers/layers.h"
#include "nn/layers/lengths.h"

namespace lockstep {
namespace {

using Cell = proto::Layer::Cell;

// Its outputs are its input's steps.
class SplitLayer : public Layer {
 public:
  SplitLayer(int64_t steps, int64_t width) : steps_(steps), width_(width) {}

  Traits traits() const override { return {}; }

  void Forward(const Pass& pass) const override {
    for (int64_t step = 0; step < steps_; ++step)
      pass.kernels->CopyRows(pass.batch, width_, pass.inputs[0] + step * width_, steps_ * width_,
                             pass.outputs[step], width_);
  }

  void Backward(const Pass& pass) const override {
    if (std::ranges::count(pass.output_gradients, DevicePtr()) > 0)
      pass.kernels->Fill(pass.batch * steps_ * width_, 0, pass.input_gradients[0]);
    for (int64_t step = 0; step < steps_; ++step) {
      if (!pass.output_gradients[step]) continue;
      pass.kernels->CopyRows(pass.batch, width_, pass.output_gradients[step], width_,
                             pass.input_gradients[0] + step * width_, steps_ * width_);
    }
  }

 private:
  const int64_t steps_;
  const int64_t width_;
};

class ZerosLayer : public Layer {
 public:
  explicit ZerosLayer(int64_t size) : size_(size) {}

  Traits traits() const override { return {}; }
  void Forward(const Pass& pass) const override {
    pass.kernels->Fill(pass.batch * size_, 0, pass.outputs[0]);
  }
  void Backward(const Pass& /*pass*/) const override {}

 private:
  const int64_t size_;
};

absl::StatusOr<std::vector<int>> AddSteps(int input, const Lengths& lengths,
                                          GraphBuilder& builder) {
  const Value x = builder.value(input);
  const int layout = x.channel_axis > 0 ? x.channel_axis : kRowMajor;
  ASSIGN_OR_RETURN(input, InLayout(input, layout, builder));
  ASSIGN_OR_RETURN(input, lengths.Mask(input, builder));
  const Value step = {.shape = {x.shape.begin() + 1, x.shape.end()},
                      .channel_axis = layout == kRowMajor ? kRowMajor : layout - 1};
  return builder.AddNode(std::make_shared<SplitLayer>(x.shape[0], step.size()), {input}, {},
                         std::vector(x.shape[0], step));
}

absl::StatusOr<int> AddStart(const Cell::State& state, GraphBuilder& builder) {
  const Value like = {.shape = {state.shape().begin(), state.shape().end()}};
  if (like.shape.empty() || CheckedNumValues(like.shape, GraphBuilder::kMaxValues) <= 0)
    return BadInput("it needs a shape, with from 1 to ", GraphBuilder::kMaxValues, " values");
  ASSIGN_OR_RETURN(const std::optional<int> given,
                   AddInitialState(state.name() + "0", state.initial(), like, builder));
  if (given) return *given;
  return builder.AddNodeWithOutput(std::make_shared<ZerosLayer>(like.size()), {}, {}, like.shape);
}

// Moves `states` on by one step.
absl::Status AdvanceStates(const Cell& options, int64_t step, const Lengths& lengths,
                           std::vector<int>& states, GraphBuilder& builder) {
  for (int i = 0; i < options.state_size(); ++i) {
    const std::string context = "the state " + Quoted(options.state(i).name());
    ASSIGN_OR_RETURN(const int next, InContext(context, builder.Find(options.state(i).next())));
    if (const Shape shape = builder.value(states[i]).shape; builder.value(next).shape != shape)
      return InContext(context, ShapeError(builder.value(next), ShapeText(shape)));
    ASSIGN_OR_RETURN(states[i], lengths.Hold(step, states[i], next, builder));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<int> AddUserCell(const Cell& options, int input,
                                absl::FunctionRef<absl::StatusOr<int>()> add_block,
                                GraphBuilder& builder) {
  if (builder.value(input).shape.empty()) return ShapeError(builder.value(input), "[steps, ...]");
  const int64_t steps = builder.value(input).shape[0];
  RETURN_IF_ERROR(CheckRange("the number of steps", steps, 1, GraphBuilder::kMaxNodes));
  ASSIGN_OR_RETURN(const Lengths lengths, Lengths::Find(options.lengths(), steps, builder));
  ASSIGN_OR_RETURN(const std::vector<int> inputs, AddSteps(input, lengths, builder));
  std::vector<int> states;
  for (const Cell::State& state : options.state()) {
    ASSIGN_OR_RETURN(states.emplace_back(),
                     InContext("the state " + Quoted(state.name()), AddStart(state, builder)));
  }
  std::vector<int> outputs(steps);
  for (int64_t n = 0; n < steps; ++n) {
    const int64_t step = options.reverse() ? steps - 1 - n : n;
    builder.BeginStep(n);
    RETURN_IF_ERROR(builder.Publish(inputs[step], ".input"));
    for (int i = 0; i < options.state_size(); ++i)
      RETURN_IF_ERROR(builder.Publish(states[i], "." + options.state(i).name()));
    ASSIGN_OR_RETURN(outputs[step], add_block());
    RETURN_IF_ERROR(AdvanceStates(options, step, lengths, states, builder));
    builder.EndStep();
  }
  for (int i = 0; i < options.state_size(); ++i) {
    Value last = builder.value(states[i]);
    last.is_state = true;
    ASSIGN_OR_RETURN(const int state, AddPart(states[i], 0, last, builder));
    RETURN_IF_ERROR(builder.Publish(state, "." + options.state(i).name()));
  }
  const Value step = {.shape = builder.value(outputs[0]).shape,
                      .channel_axis = builder.value(outputs[0]).channel_axis};
  ASSIGN_OR_RETURN(const int stacked, AddStack(outputs, builder));
  ASSIGN_OR_RETURN(const int sequence, lengths.Mask(stacked, builder));
  RETURN_IF_ERROR(lengths.Publish(sequence, step, builder));
  return sequence;
}

}  // namespace lockstep
