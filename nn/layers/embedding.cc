#include "nn/layers/layers.h"

namespace lockstep {
namespace {

class EmbeddingLayer : public Layer {
 public:
  explicit EmbeddingLayer(const Lookup& one_sample) : sizes_(one_sample) {}

  Traits traits() const override { return {.index_input = 0}; }
  void Forward(const Pass& pass) const override {
    pass.kernels->Gather(LookupFor(pass), pass.tensors[0], pass.outputs[0]);
  }
  void Backward(const Pass& pass) const override {
    pass.kernels->Scatter(LookupFor(pass), pass.output_gradients[0], pass.tensor_sums[0]);
  }

 private:
  Lookup LookupFor(const Pass& pass) const {
    return {pass.batch * sizes_.count, sizes_.width, sizes_.table_rows, pass.inputs[0]};
  }

  const Lookup sizes_;
};

// The rows that the batch looks up stand in for a row-sparse table; see Executor::Lookup.
class TableLayer : public Layer {
 public:
  explicit TableLayer(int64_t values_per_sample) : values_per_sample_(values_per_sample) {}

  Traits traits() const override { return {.index_input = 0}; }

  void Forward(const Pass& pass) const override {
    pass.kernels->Copy(pass.batch * values_per_sample_, pass.tensors[0], pass.outputs[0]);
  }

  void Backward(const Pass& pass) const override {
    pass.kernels->Copy(pass.batch * values_per_sample_, pass.output_gradients[0],
                       pass.tensor_sums[0]);
  }

 private:
  const int64_t values_per_sample_;
};

}  // namespace

absl::StatusOr<int> AddEmbedding(const proto::Layer::Embedding& options, int input,
                                 GraphBuilder& builder) {
  RETURN_IF_ERROR(CheckRange("rows", options.rows(), 1, (int64_t{1} << 31) - 1));
  RETURN_IF_ERROR(CheckRange("width", options.width(), 1));
  RETURN_IF_ERROR(builder.UseAsIndices(input, options.rows(), "rows in " + builder.layer_name()));
  proto::TensorSpec normal;
  normal.set_normal_deviation(1);
  if (!options.dense()) normal.set_kind(proto::TensorSpec::TABLE);
  ASSIGN_OR_RETURN(const int table,
                   builder.AddTensor("weight", {options.rows(), options.width()}, normal));
  Shape shape = builder.value(input).shape;
  const Lookup sizes = {
      .count = NumValues(shape), .width = options.width(), .table_rows = options.rows()};
  shape.push_back(options.width());
  if (!options.dense())
    return builder.AddNodeWithOutput(std::make_shared<TableLayer>(NumValues(shape)), {input},
                                     {table}, shape);
  return builder.AddNodeWithOutput(std::make_shared<EmbeddingLayer>(sizes), {input}, {table},
                                   shape);
}

}  // namespace lockstep
