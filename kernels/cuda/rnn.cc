// LSTM and GRU on cuDNN's RNN v8. A ConvLSTM goes step by step, with Lockstep's own gates.

#include <utility>

#include "base/shape.h"
#include "kernels/cuda/cuda_kernels.h"

namespace lockstep::cuda {

// A layer's state. Sequences have time first, in the order in which the cell takes the steps.
struct CudaKernels::RnnMemory {
  RnnMemory(const SequenceSpec& spec, const RnnPlan& plan, DevicePtr start) {
    const auto take = [&](size_t bytes) {
      return start + std::exchange(values, values + RoundUp(static_cast<int64_t>(bytes), 256) / 4);
    };
    const size_t row_bytes = spec.steps * spec.batch * sizeof(float);
    x = take(row_bytes * spec.from_input.in_channels);
    dx = take(row_bytes * spec.from_input.in_channels);
    y = take(row_bytes * spec.from_state.in_channels);
    dy = take(row_bytes * spec.from_state.in_channels);
    weights = take(plan.weight_bytes);
    work = take(plan.work_bytes);
    reserve = take(plan.reserve_bytes);
  }

  int64_t values = 0;
  DevicePtr x, dx, y, dy, weights, work, reserve;
};

const CudaKernels::RnnPlan* CudaKernels::PlanFor(const SequenceSpec& spec) {
  if (!context_.Select()) return nullptr;
  const std::array<int64_t, 5> key = {spec.kind, spec.batch, spec.steps,
                                      spec.from_input.in_channels, spec.from_state.in_channels};
  if (const auto known = rnns_.find(key); known != rnns_.end()) return &known->second;
  RnnPlan plan = {{spec, context_.fast_math, errors_}};
  const RnnDescriptors& d = plan.descriptors;
  const bool made =
      errors_.ok() &&
      errors_.Check(cudnnGetRNNWeightSpaceSize(context_.cudnn, d.rnn.get(), &plan.weight_bytes)) &&
      errors_.Check(cudnnGetRNNTempSpaceSizes(context_.cudnn, d.rnn.get(), CUDNN_FWD_MODE_TRAINING,
                                              d.x.get(), &plan.work_bytes, &plan.reserve_bytes));
  return made ? &rnns_.emplace(key, std::move(plan)).first->second : nullptr;
}

// cuDNN numbers the input's gates first and then the state's, each in PyTorch's order.
void CudaKernels::MapRnnWeights(const SequenceSpec& spec, const RnnPlan& plan,
                                const SequenceArrays& tensors, DevicePtr space, bool into_space) {
  const auto gates = static_cast<int>(CellStep{spec.kind}.num_gates());
  const int64_t hidden = spec.from_state.in_channels;
  const TensorDescriptor unused_matrix =
      Create(errors_, cudnnCreateTensorDescriptor, cudnnDestroyTensorDescriptor);
  const TensorDescriptor unused_bias =
      Create(errors_, cudnnCreateTensorDescriptor, cudnnDestroyTensorDescriptor);
  const auto copy = [&](int64_t count, DevicePtr ours, void* theirs) {
    into_space ? Copy(count, ours, DevicePtr(theirs)) : Copy(count, DevicePtr(theirs), ours);
  };
  for (int id = 0; id < 2 * gates && errors_.ok(); ++id) {
    void* matrix = nullptr;
    void* bias = nullptr;
    if (!errors_.Check(cudnnGetRNNWeightParams(
            context_.cudnn, plan.descriptors.rnn.get(), /*pseudoLayer=*/0, plan.weight_bytes,
            space.as(), id, unused_matrix.get(), &matrix, unused_bias.get(), &bias))) {
      return;
    }
    const bool of_input = id < gates;
    const int64_t values = hidden * (of_input ? spec.from_input.in_channels : hidden);
    copy(values, (of_input ? tensors.input_weights : tensors.state_weights) + id % gates * values,
         matrix);
    copy(hidden, (of_input ? tensors.input_bias : tensors.state_bias) + id % gates * hidden, bias);
  }
}

// cuDNN's one direction is forward, so a reversed cell gets its steps in reverse.
void CudaKernels::SwapTimeAndBatch(const SequenceSpec& spec, int64_t width, DevicePtr batch_first,
                                   DevicePtr time_first, bool to_time_first) {
  if (!spec.reverse) {
    to_time_first ? Transpose(1, spec.batch, spec.steps, width, batch_first, time_first)
                  : Transpose(1, spec.steps, spec.batch, width, time_first, batch_first);
    return;
  }
  for (int64_t t = 0; t < spec.steps; ++t) {
    const DevicePtr strided = batch_first + t * width;
    const DevicePtr packed = time_first + (spec.steps - 1 - t) * spec.batch * width;
    to_time_first ? CopyRows(spec.batch, width, strided, spec.steps * width, packed, width)
                  : CopyRows(spec.batch, width, packed, width, strided, spec.steps * width);
  }
}

int64_t CudaKernels::SequenceStateValues(const SequenceSpec& spec) {
  if (!RnnDescriptors::Supports(spec)) return StepwiseStateValues(spec);
  const RnnPlan* plan = PlanFor(spec);
  return plan == nullptr ? 0 : RnnMemory(spec, *plan, {}).values;
}

void CudaKernels::Sequence(const SequenceSpec& spec, const SequenceArrays& arrays) {
  if (!RnnDescriptors::Supports(spec)) {
    Kernels::Sequence(spec, arrays);
    return;
  }
  const RnnPlan* plan = PlanFor(spec);
  if (plan == nullptr) return;
  const RnnDescriptors& d = plan->descriptors;
  const RnnMemory memory(spec, *plan, arrays.state);
  MapRnnWeights(spec, *plan, arrays, memory.weights, /*into_space=*/true);
  SwapTimeAndBatch(spec, spec.from_input.in_channels, arrays.x, memory.x, /*to_time_first=*/true);
  if (!errors_.ok()) return;
  errors_.Check(cudnnRNNForward(
      context_.cudnn, d.rnn.get(), CUDNN_FWD_MODE_TRAINING, /*devSeqLengths=*/nullptr, d.x.get(),
      memory.x.as(), d.y.get(), memory.y.as(), d.state.get(), arrays.h0.as(), arrays.last_h.as(),
      d.state.get(), arrays.c0.as(), arrays.last_c.as(), plan->weight_bytes, memory.weights.as(),
      plan->work_bytes, memory.work.as(), plan->reserve_bytes, memory.reserve.as()));
  SwapTimeAndBatch(spec, spec.from_state.in_channels, arrays.y, memory.y, /*to_time_first=*/false);
}

void CudaKernels::SequenceBackward(const SequenceSpec& spec, const SequenceArrays& arrays,
                                   const SequenceArrays& gradients) {
  if (!RnnDescriptors::Supports(spec)) {
    Kernels::SequenceBackward(spec, arrays, gradients);
    return;
  }
  const RnnPlan* plan = PlanFor(spec);
  if (plan == nullptr) return;
  const RnnDescriptors& d = plan->descriptors;
  const RnnMemory memory(spec, *plan, arrays.state);
  if (gradients.y) {
    SwapTimeAndBatch(spec, spec.from_state.in_channels, gradients.y, memory.dy,
                     /*to_time_first=*/true);
  } else {
    Fill(spec.steps * spec.batch * spec.from_state.in_channels, 0, memory.dy);
  }
  if (!errors_.ok()) return;
  errors_.Check(cudnnRNNBackwardData_v8(
      context_.cudnn, d.rnn.get(), /*devSeqLengths=*/nullptr, d.y.get(), memory.y.as(),
      memory.dy.as(), d.x.get(), memory.dx.as(), d.state.get(), arrays.h0.as(),
      gradients.last_h.as(), gradients.h0.as(), d.state.get(), arrays.c0.as(),
      gradients.last_c.as(), gradients.c0.as(), plan->weight_bytes, memory.weights.as(),
      plan->work_bytes, memory.work.as(), plan->reserve_bytes, memory.reserve.as()));
  // The weights' copy has served, and becomes their gradient, which cuDNN only adds to.
  Fill(static_cast<int64_t>(plan->weight_bytes / sizeof(float)), 0, memory.weights);
  if (!errors_.ok()) return;
  errors_.Check(cudnnRNNBackwardWeights_v8(
      context_.cudnn, d.rnn.get(), CUDNN_WGRAD_MODE_ADD, /*devSeqLengths=*/nullptr, d.x.get(),
      memory.x.as(), d.state.get(), arrays.h0.as(), d.y.get(), memory.y.as(), plan->weight_bytes,
      memory.weights.as(), plan->work_bytes, memory.work.as(), plan->reserve_bytes,
      memory.reserve.as()));
  MapRnnWeights(spec, *plan, gradients, memory.weights, /*into_space=*/false);
  if (gradients.x)
    SwapTimeAndBatch(spec, spec.from_input.in_channels, gradients.x, memory.dx,
                     /*to_time_first=*/false);
}

}  // namespace lockstep::cuda
