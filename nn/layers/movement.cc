// Layers that only move values.

#include <algorithm>

#include "base/text.h"
#include "nn/layers/layers.h"

namespace lockstep {
namespace {

// A sample is [outer, a, b] before and [outer, b, a] after.
class TransposeLayer : public Layer {
 public:
  TransposeLayer(int64_t outer, int64_t a, int64_t b) : outer_(outer), a_(a), b_(b) {}

  Traits traits() const override { return {.backward_inputs = 0}; }
  void Forward(const Pass& pass) const override {
    pass.kernels->Transpose(pass.batch * outer_, a_, b_, 1, pass.inputs[0], pass.outputs[0]);
  }
  void Backward(const Pass& pass) const override {
    pass.kernels->Transpose(pass.batch * outer_, b_, a_, 1, pass.output_gradients[0],
                            pass.input_gradients[0]);
  }

 private:
  const int64_t outer_;
  const int64_t a_;
  const int64_t b_;
};

// Takes `width` values at `offset` from each of a sample's rows of `size`. All of them is a
// reshape.
class PartLayer : public Layer {
 public:
  PartLayer(int64_t size, int64_t offset, int64_t width, int64_t rows = 1)
      : size_(size), offset_(offset), width_(width), rows_(rows) {}

  Traits traits() const override {
    return {.works_in_place = width_ == size_, .backward_inputs = 0};
  }

  void Forward(const Pass& pass) const override {
    if (pass.inputs[0] != pass.outputs[0])
      pass.kernels->CopyRows(pass.batch * rows_, width_, pass.inputs[0] + offset_, size_,
                             pass.outputs[0], width_);
  }

  void Backward(const Pass& pass) const override {
    if (pass.input_gradients[0] == pass.output_gradients[0]) return;
    if (width_ < size_) pass.kernels->Fill(pass.batch * rows_ * size_, 0, pass.input_gradients[0]);
    pass.kernels->CopyRows(pass.batch * rows_, width_, pass.output_gradients[0], width_,
                           pass.input_gradients[0] + offset_, size_);
  }

 private:
  const int64_t size_;
  const int64_t offset_;
  const int64_t width_;
  const int64_t rows_;
};

// Input i is [rows, widths[i]] for each sample, and the output has them side by side.
class ConcatLayer : public Layer {
 public:
  ConcatLayer(int64_t rows, const std::vector<int64_t>& widths) : rows_(rows), offsets_{0} {
    for (const int64_t width : widths) offsets_.push_back(offsets_.back() + width);
  }

  Traits traits() const override { return {.backward_inputs = 0}; }

  void Forward(const Pass& pass) const override {
    for (size_t i = 0; i < pass.inputs.size(); ++i) {
      pass.kernels->CopyRows(pass.batch * rows_, Width(i), pass.inputs[i], Width(i),
                             pass.outputs[0] + offsets_[i], offsets_.back());
    }
  }

  void Backward(const Pass& pass) const override {
    for (size_t i = 0; i < pass.inputs.size(); ++i) {
      if (!pass.input_gradients[i]) continue;
      pass.kernels->CopyRows(pass.batch * rows_, Width(i), pass.output_gradients[0] + offsets_[i],
                             offsets_.back(), pass.input_gradients[i], Width(i));
    }
  }

 private:
  int64_t Width(size_t input) const { return offsets_[input + 1] - offsets_[input]; }

  const int64_t rows_;
  std::vector<int64_t> offsets_;
};

// Between row-major and `axis` last, in either direction.
absl::StatusOr<int> AddTranspose(int input, int axis, bool to_last, GraphBuilder& builder) {
  const Value x = builder.value(input);
  const int64_t channels = x.shape[axis];
  const int64_t positions = NumValues(std::span(x.shape).subspan(axis + 1));
  const auto layer = std::make_shared<TransposeLayer>(x.size() / (channels * positions),
                                                      to_last ? channels : positions,
                                                      to_last ? positions : channels);
  return builder.AddNodeWithOutput(layer, {input}, {}, x.shape, to_last ? axis : kRowMajor);
}

bool IsRowMajorAnyway(const Shape& shape, int channel_axis) {
  return channel_axis == kRowMajor || shape[channel_axis] == 1 ||
         NumValues(std::span(shape).subspan(channel_axis + 1)) == 1;
}

// A layout in which a value can be cut along an axis, and the rows that then each have all of it.
struct Rows {
  Rows(const Value& value, int axis)
      : layout(value.channel_axis == axis ? axis : kRowMajor),
        count(layout == kRowMajor ? NumValues(std::span(value.shape).first(axis))
                                  : value.size() / value.shape[axis]) {}

  int layout;
  int64_t count;
};

}  // namespace

absl::StatusOr<int> InLayout(int input, int channel_axis, GraphBuilder& builder) {
  const Value x = builder.value(input);
  if (x.channel_axis == channel_axis) return input;
  if (!IsRowMajorAnyway(x.shape, x.channel_axis)) {
    ASSIGN_OR_RETURN(input, AddTranspose(input, x.channel_axis, /*to_last=*/false, builder));
  }
  return IsRowMajorAnyway(x.shape, channel_axis)
             ? input
             : AddTranspose(input, channel_axis, /*to_last=*/true, builder);
}

absl::StatusOr<int> AddReshape(Shape shape, int input, GraphBuilder& builder) {
  const Value x = builder.value(input);
  const std::string asked = ShapeText(shape);
  if (const auto free = std::ranges::find(shape, -1); free != shape.end()) {
    *free = 1;
    *free = x.size() / std::max<int64_t>(1, CheckedNumValues(shape, x.size()).value_or(1));
  }
  if (CheckedNumValues(shape, x.size()) != x.size() || shape.size() > 16)
    return ShapeError(x, "of as many values as " + asked);
  ASSIGN_OR_RETURN(input, InLayout(input, kRowMajor, builder));
  return AddPart(input, 0, {.shape = shape}, builder);
}

absl::StatusOr<int> AddPart(int input, int64_t index, const Value& part, GraphBuilder& builder) {
  const auto layer =
      std::make_shared<PartLayer>(builder.value(input).size(), index * part.size(), part.size());
  ASSIGN_OR_RETURN(const std::vector<int> outputs, builder.AddNode(layer, {input}, {}, {part}));
  return outputs[0];
}

absl::StatusOr<int> AddConcat(int64_t axis, const std::vector<int>& inputs, GraphBuilder& builder) {
  const Value first = builder.value(inputs[0]);
  const int64_t rank = std::ssize(first.shape);
  ASSIGN_OR_RETURN(axis, AxisOf(first, axis));
  const auto [layout, rows] = Rows(first, static_cast<int>(axis));
  Shape shape = first.shape;
  shape[axis] = 0;
  std::vector<int> parts;
  std::vector<int64_t> widths;
  for (const int input : inputs) {
    const Value part = builder.value(input);
    Shape expected = first.shape;
    if (std::ssize(part.shape) == rank) expected[axis] = part.shape[axis];
    if (part.shape != expected)
      return ShapeError(part, absl::StrCat(ShapeText(expected), ", like ", Quoted(first.name),
                                           " on the other axes"));
    shape[axis] += part.shape[axis];
    widths.push_back(part.size() / rows);
    ASSIGN_OR_RETURN(parts.emplace_back(), InLayout(input, layout, builder));
  }
  return builder.AddNodeWithOutput(std::make_shared<ConcatLayer>(rows, widths), parts, {}, shape,
                                   layout);
}

absl::StatusOr<int> AddStack(const std::vector<int>& inputs, GraphBuilder& builder) {
  const Value first = builder.value(inputs[0]);
  std::vector<int> parts;
  for (const int input : inputs) {
    ASSIGN_OR_RETURN(parts.emplace_back(), InLayout(input, first.channel_axis, builder));
  }
  Shape shape = first.shape;
  shape.insert(shape.begin(), std::ssize(inputs));
  return builder.AddNodeWithOutput(
      std::make_shared<ConcatLayer>(1, std::vector(inputs.size(), first.size())), parts, {}, shape,
      first.channel_axis == kRowMajor ? kRowMajor : first.channel_axis + 1);
}

absl::StatusOr<int> AddSlice(const proto::Layer::Slice& options, int input, GraphBuilder& builder) {
  const Value x = builder.value(input);
  ASSIGN_OR_RETURN(const int axis, AxisOf(x, options.axis()));
  const int64_t size = x.shape[axis];
  const auto place = [&](int64_t given) { return given < 0 ? given + size : given; };
  const Range range = {place(options.begin()), options.has_end() ? place(options.end()) : size};
  if (range.empty() || range.begin < 0 || range.end > size)
    return BadInput("axis ", axis, " of ", Quoted(x.name), " ", ShapeText(x.shape),
                    " has no part from ", range.begin, " to ", range.end);
  const auto [layout, rows] = Rows(x, axis);
  const int64_t inner = x.size() / rows / size;
  Shape shape = x.shape;
  shape[axis] = range.size();
  ASSIGN_OR_RETURN(input, InLayout(input, layout, builder));
  return builder.AddNodeWithOutput(
      std::make_shared<PartLayer>(size * inner, range.begin * inner, range.size() * inner, rows),
      {input}, {}, shape, layout);
}

}  // namespace lockstep
