// Each function checks one layer of a model file against its input, adds its nodes and tensors to
// the graph, and returns the value that it produces. Initial weights are drawn as PyTorch draws
// them.

#pragma once

#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "nn/builder.h"
#include "proto/model.pb.h"

namespace lockstep {

// conv.cc
absl::StatusOr<int> AddConv(const proto::Layer::Conv& options, int input, GraphBuilder& builder);
absl::StatusOr<int> AddTransposedConv(const proto::Layer::TransposedConv& options, int input,
                                      GraphBuilder& builder);
absl::StatusOr<int> AddDense(const proto::Layer::Dense& options, int input, GraphBuilder& builder);

// pool.cc
absl::StatusOr<int> AddPool(PoolSpec::Kind kind, const proto::Layer::Pool& options, int input,
                            GraphBuilder& builder);
absl::StatusOr<int> AddGlobalPool(PoolSpec::Kind kind, int input, GraphBuilder& builder);

// normalization.cc
absl::StatusOr<int> AddBatchNorm(const proto::Layer::BatchNorm& options, int input,
                                 GraphBuilder& builder);
absl::StatusOr<int> AddLayerNorm(const proto::Layer::LayerNorm& options, int input,
                                 GraphBuilder& builder);
absl::StatusOr<int> AddGroupNorm(const proto::Layer::GroupNorm& options, int input,
                                 GraphBuilder& builder);

// elementwise.cc
absl::StatusOr<int> AddActivation(Activation kind, int input, GraphBuilder& builder);
absl::StatusOr<int> AddDropout(const proto::Layer::Dropout& options, int input,
                               GraphBuilder& builder);
absl::StatusOr<int> AddSum(const std::vector<int>& inputs, GraphBuilder& builder);
absl::StatusOr<int> AddProduct(const std::vector<int>& inputs, GraphBuilder& builder);
absl::StatusOr<int> AddSoftmax(const proto::Layer::Softmax& options, int input,
                               GraphBuilder& builder);

// stretch.cc
absl::StatusOr<int> AddUpsample(const proto::Layer::Upsample& options, int input,
                                GraphBuilder& builder);
// Repeats `input`, which has a value for each channel of `shape`, at all of its positions.
absl::StatusOr<int> AddSpread(int input, const Shape& shape, GraphBuilder& builder);

// initial_state.cc
absl::StatusOr<int> AddParameter(const proto::Layer::Parameter& options, GraphBuilder& builder);

// movement.cc
// `input` with `channel_axis` last in memory. It is `input` itself if its bytes would be the same.
absl::StatusOr<int> InLayout(int input, int channel_axis, GraphBuilder& builder);
absl::StatusOr<int> AddReshape(Shape shape, int input, GraphBuilder& builder);
absl::StatusOr<int> AddConcat(int64_t axis, const std::vector<int>& inputs, GraphBuilder& builder);
// Joins values of one shape along a new first axis.
absl::StatusOr<int> AddStack(const std::vector<int>& inputs, GraphBuilder& builder);
absl::StatusOr<int> AddSlice(const proto::Layer::Slice& options, int input, GraphBuilder& builder);
// Part `index` of `input`'s memory, cut into parts like `part`.
absl::StatusOr<int> AddPart(int input, int64_t index, const Value& part, GraphBuilder& builder);

// embedding.cc
absl::StatusOr<int> AddEmbedding(const proto::Layer::Embedding& options, int input,
                                 GraphBuilder& builder);

// recurrent.cc. These also publish the outputs .sequence, .last, .h and .c.
absl::StatusOr<int> AddRecurrent(CellStep::Kind kind, const proto::Layer::Recurrent& options,
                                 int input, GraphBuilder& builder);
absl::StatusOr<int> AddConvLstm(const proto::Layer::ConvLstm& options, int input,
                                GraphBuilder& builder);

// user_cell.cc. It publishes .sequence, .last and each state. `add_block` adds the layers of one
// step, which find .input and the states, and returns their output.
absl::StatusOr<int> AddUserCell(const proto::Layer::Cell& options, int input,
                                absl::FunctionRef<absl::StatusOr<int>()> add_block,
                                GraphBuilder& builder);

// score.cc. `score` is the loss if it is the same object as `loss`.
absl::Status AddScore(const proto::Model::Score& score, const proto::Model::Score& loss,
                      int prediction, int target, GraphBuilder& builder);
Shape TargetShape(const proto::Model::Score& score, const proto::Model::Score& loss,
                  const Value& prediction);

}  // namespace lockstep
